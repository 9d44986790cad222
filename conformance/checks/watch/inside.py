"""Sets up watching in the program's own process. This module imports no jax, which reads its settings on import."""

import atexit
import contextlib
import functools
import importlib.abc
import inspect
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from ...workers.variables import WATCH_ORDERS
from .orders import STARTUP, Orders

STOP = signal.SIGURG  # Programs have other uses for SIGUSR1 and SIGUSR2.
SECONDS_FOR_LOADERS = 20


class _AfterImport(importlib.abc.MetaPathFinder):
    """Runs its `actions` as soon as jax has been imported."""

    def __init__(self) -> None:
        self.actions: list[Callable[[], None]] = []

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
            for action in self.actions:
                action()

        spec.loader.exec_module = execute_and_act
        return spec


_after_import = _AfterImport()


@contextlib.contextmanager
def _sparing_the_program(orders: Orders) -> Iterator[None]:
    """Report an error in starting to watch, as on a jax whose internals have changed, without raising it.

    The program then runs on, and the check fails.
    """
    try:
        yield
    except Exception as error:
        print(f"shardcheck: an internal error, {type(error).__name__}: {error}. Please report it.", file=sys.stderr)
        orders.mark_as_incomplete()


def watch_with(orders: Orders, on_start: Callable[[Any], None] = lambda watcher: None) -> None:
    """Watch calls as soon as jax is imported. The watcher is made at the first call, and given to `on_start`."""

    def new_watcher() -> Any:
        with _sparing_the_program(orders):
            from .watcher import Watcher

            on_start(watcher := Watcher(orders))
            return watcher
        return None

    def start_listening() -> None:
        with _sparing_the_program(orders):
            from .interception import listen

            listen(new_watcher)

    if "jax" in sys.modules:
        start_listening()
        return
    _after_import.actions.append(start_listening)
    if _after_import not in sys.meta_path:
        sys.meta_path.insert(0, _after_import)


def _pass_on_to_children(orders: Orders) -> None:
    """Arrange for child processes to be watched too, while `os.environ` shows no sign of shardcheck."""
    others = [entry for entry in os.environ["PYTHONPATH"].split(os.pathsep) if entry != STARTUP]
    os.environ["PYTHONPATH"] = os.pathsep.join(others)
    if not others:
        del os.environ["PYTHONPATH"]

    def set_what_children_inherit() -> None:
        inherited = orders.added_to(os.environ)
        for name in (WATCH_ORDERS, "PYTHONPATH"):
            os.putenv(name, inherited[name])

    set_what_children_inherit()
    start_child, signature = subprocess.Popen.__init__, inspect.signature(subprocess.Popen.__init__)

    def start_watched_child(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        variables = call.arguments.get("env")
        if variables is None:
            set_what_children_inherit()  # The program may have set PYTHONPATH since.
        elif WATCH_ORDERS not in variables and all(isinstance(name, str) for name in variables):
            call.arguments["env"] = orders.added_to(variables)
        start_child(*call.args, **call.kwargs)

    subprocess.Popen.__init__ = functools.wraps(start_child)(start_watched_child)  # type: ignore[method-assign]


def _end_loaders() -> None:
    """Stop a program from waiting for ever for its data loaders, after it has been ended early.

    Such a program has not told its loaders to stop. So once the main thread is done, the threads and processes that
    Python joins are abandoned if nothing has been written for a while.
    """
    import psutil

    def bytes_written() -> int:
        total = 0
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with contextlib.suppress(psutil.Error, AttributeError):  # Not every system counts them.
                total += process.io_counters().write_chars
        return total

    main = threading.main_thread()
    main.join()
    while True:
        before = bytes_written()
        time.sleep(SECONDS_FOR_LOADERS)
        running = {frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._current_frames()[main.ident or 0])}
        if bytes_written() > before:
            continue
        if "_exit_function" in running:  # That of multiprocessing.
            for child in sys.modules["multiprocessing"].active_children():
                child.terminate()
        elif "_shutdown" in running:  # That of threading.
            atexit._run_exitfuncs()
            sys.stdout.flush()
            os._exit(1 if hasattr(sys, "last_value") else 0)


def _stop(*_: Any) -> None:
    threading.Thread(target=_end_loaders, daemon=True).start()
    sys.exit(0)


def start() -> None:
    """Start watching this process, with the orders in its environment. startup/sitecustomize.py calls this."""
    orders = Orders.read(os.environ.pop(WATCH_ORDERS))
    _pass_on_to_children(orders)
    if os.getppid() == orders.owner:
        signal.signal(STOP, _stop)
    watch_with(orders)
