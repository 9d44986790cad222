"""Python runs this before a watched program, which is otherwise started as it would be without us."""

import importlib
import os
import sys

del sys.modules["sitecustomize"]
sys.path.remove(os.path.dirname(__file__))
importlib.import_module("shardcheck.watching.inside").start()
try:
    importlib.import_module("sitecustomize")  # The one that this has stood in front of.
except ModuleNotFoundError:
    sys.modules["sitecustomize"] = type(sys)("sitecustomize")
