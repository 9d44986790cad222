import os

# Nothing here needs fast code, and generating it is most of a test's time.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
