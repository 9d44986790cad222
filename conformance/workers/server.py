"""The fork server: a process that imports jax once, and forks a fresh child whenever a worker needs one.

It never starts a backend itself, because a process whose backend runs must not fork.
"""

import contextlib
import gc
import importlib
import os
import pickle
import resource
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

from ..support.processes import end_with_descendants

# In a child: the connection to the owner.
_owner: list[Connection] = []


def ask(question: Any) -> Any:
    """In a worker: sends a question to the caller's `answer` function, and returns the reply."""
    _owner[0].send(("question", question, 0))
    return _owner[0].recv()


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _serve(tasks: Connection) -> None:
    _owner.append(tasks)
    while True:
        request = tasks.recv_bytes()
        try:
            function, arguments = pickle.loads(request)
            reply = pickle.dumps(("value", function(*arguments), _peak_bytes()))
        except Exception as error:
            reply = pickle.dumps(("error", (type(error).__name__, str(error), traceback.format_exc()), _peak_bytes()))
        tasks.send_bytes(reply)


def main(control_fd: int, preload: list[str]) -> None:
    control = socket.socket(fileno=control_fd)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for module in preload:
        importlib.import_module(module)
    gc.freeze()
    gc.set_threshold(50_000)  # Tracing makes many small objects, and few cycles.
    while True:
        _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if not descriptors:
            os._exit(0)
        child = os.fork()
        if child == 0:
            try:
                control.close()
                os.set_inheritable(descriptors[0], False)
                _serve(Connection(descriptors[0]))
            finally:
                os._exit(1)
        os.setpgid(child, child)
        os.close(descriptors[0])
        # The owner's request and the owner's death both end this wait, so no child outlives its owner.
        with contextlib.suppress(OSError):
            control.sendall(child.to_bytes(8, "big", signed=True))
            control.recv(1)
        end_with_descendants(child)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with contextlib.suppress(OSError):
            control.sendall(status.to_bytes(8, "big", signed=True))
