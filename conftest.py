"""Settings for pytest in a checkout. The cases need none: each runs in a worker with its own devices."""

import importlib.metadata
import os

import hypothesis

# With the extra [tpu] installed, any jax program loads libtpu, which would ask a cloud metadata server.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=40)
hypothesis.settings.load_profile("seeded")


def pytest_report_header() -> str:
    return f"jax {importlib.metadata.version('jax')}"
