"""Python runs this before a watched program and its children. It starts watching, and runs any other sitecustomize."""

import importlib
import json
import os
import sys

del sys.modules["sitecustomize"]
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
# Another Python may not have shardcheck, or another jax.
if json.loads(os.environ.get("SHARDCHECK_WATCH") or "{}").get("prefix") == sys.prefix:
    importlib.import_module("shardcheck.checks.watch.inside").start()
try:
    importlib.import_module("sitecustomize")  # The one that this has stood in front of.
except ModuleNotFoundError:
    sys.modules["sitecustomize"] = type(sys)("sitecustomize")
