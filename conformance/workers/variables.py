"""The one policy on environment variables, for workers and for the scripts that we run.

A verdict is about the release, so settings that change what jax does are dropped. Two are kept, and reported.
"""

import os
import re

COUNT_FLAG = "--xla_force_host_platform_device_count"
KEPT = ("XLA_FLAGS", "JAX_USE_SHARDY_PARTITIONER")
WATCH_ORDERS = "SHARDCHECK_WATCH"  # When it is empty, a worker is not watched along with its owner.
_DROPPED = re.compile(r"JAX_.*|PYTHONWARNINGS|PYTHONOPTIMIZE|PYTHONDEVMODE|TF_CPP_MIN_LOG_LEVEL")


def neutral_variables() -> dict[str, str]:
    users = {name: value for name, value in os.environ.items() if name in KEPT or not _DROPPED.fullmatch(name)}
    return {**users, "JAX_PLATFORMS": "cpu", "KERAS_BACKEND": "jax", WATCH_ORDERS: ""}


def less_device_count(variable: str = "XLA_FLAGS") -> str:
    """Returns the value of an environment variable, without the flag that sets the number of fake devices."""
    return re.sub(rf"{COUNT_FLAG}\S*", "", os.environ.get(variable, "")).strip()


def kept_settings() -> dict[str, str]:
    """Returns the user's settings that workers keep. The device count is left out, as workers choose their own."""
    return {name: value for name in KEPT if (value := less_device_count(name))}
