"""Several workers behind one iterator."""

import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

from ..errors import NothingTested
from .worker import Worker

Item = TypeVar("Item")
Value = TypeVar("Value")
_END: Any = object()


class Pool:
    """A set of workers. Leaving the context ends every worker, whatever it is doing."""

    def __init__(self, jobs: int, **options: Any):
        self.workers: list[Worker] = []
        self._threads: list[threading.Thread] = []
        self._closing = threading.Event()
        try:
            for _ in range(jobs):
                self.workers.append(Worker(**options))
        except OSError as error:
            self.__exit__()
            raise NothingTested(f"cannot start {jobs} workers ({error.strerror}): use fewer --jobs") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        for worker in self.workers:
            worker.interrupt()
        for thread in self._threads:
            thread.join(5)
        for worker in self.workers:
            worker.close()

    def map(self, work: Callable[[Worker, Item], Value], items: Iterable[Item], batch: int = 1) -> Iterator[Value]:
        """Yields each `work(worker, item)` as it ends. `work` runs in a thread here, and calls its worker.

        A worker takes a `batch` of items at a time, so that similar items can share its caches.
        """
        pending, lock = iter(items), threading.Lock()
        finished: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

        def drain(worker: Worker) -> None:
            taken: list[Item] = []
            try:
                while not self._closing.is_set():
                    if not taken:
                        with lock:
                            taken = list(itertools.islice(pending, batch))
                    if not taken:
                        break
                    finished.put((work(worker, taken.pop(0)), None))
                finished.put((_END, None))
            except BaseException as error:
                finished.put((_END, error))

        self._threads = [threading.Thread(target=drain, args=(worker,), daemon=True) for worker in self.workers]
        for thread in self._threads:
            thread.start()
        for _ in self._threads:
            value, error = finished.get()
            while value is not _END:
                yield value
                value, error = finished.get()
            if error:
                raise error
