"""What all checks share: tracing a call, sending it to a worker, and comparing its results with a reference."""
