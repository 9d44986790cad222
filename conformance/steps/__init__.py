"""Reports where a compiled step's sharding is not what its author meant."""
