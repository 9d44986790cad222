"""What happens in the watched program's own process. It imports no jax, which reads its settings when imported."""

import importlib.abc
import importlib.util
import json
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

ORDERS = "SHARDCHECK_WATCH"  # JSON: `folder`, `first`, `most_bytes` and the program's own `python_path`.
STOP = signal.SIGUSR1


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, action: Callable[[], None]):
        self._action = action

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != "jax":
            return None
        others = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: Any) -> None:
            execute(module)
            sys.meta_path.remove(self)
            self._action()

        spec.loader.exec_module = execute_and_act
        return spec


def once_jax_is_imported(action: Callable[[], None]) -> None:
    if "jax" in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _AfterImport(action))


def start() -> None:
    orders = json.loads(os.environ.pop(ORDERS))
    del os.environ["PYTHONPATH"]  # The program's own children are not watched.
    if orders["python_path"] is not None:
        os.environ["PYTHONPATH"] = orders["python_path"]
    signal.signal(STOP, lambda *_: sys.exit(0))

    def watch() -> None:
        from .spool import Spool
        from .watcher import Watcher

        Watcher(Spool(orders["folder"]), orders["first"], orders["most_bytes"]).install()

    once_jax_is_imported(watch)
