"""The fuzzer, which looks for faults in jax by running random sharded programs."""
