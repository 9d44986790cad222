"""In a watched process, writes one call to the spool. The arguments are written first, as the call may donate them."""

import contextlib
import functools
import pickle
from collections.abc import Sequence
from typing import Any

import jax

from ...compat.spellings import ref_contents
from ...errors import Inconclusive
from ...faults.sites import outcome_in_users_code
from ...jaxpr.reading import size_in_bytes
from ...jaxpr.staging import Params, argument_names, refs_of, result_names
from ...jaxpr.tracebacks import traceback_here
from ...support.text import show_bytes
from ...workers import callbacks
from ...workers.forking import arrays_to_share, in_a_copy
from ...workers.pickling import import_path
from ...workers.trace_pickling import program_options
from ..engine.call import Call
from ..engine.trace import Trace
from ..steps.tracing import works_unsharded
from .ahead import may_need_retraces, retraces_for
from .callers import python_call
from .orders import Orders
from .spool import Caught, Journal, room_in, write_whole


def _no_room(error: OSError) -> str:
    return f"it could not be copied to the temporary folder ({error.strerror}). Free some space there, or set TMPDIR"


class Copy:
    """Writes the files of one call: its trace before it runs, and its results or its error afterwards."""

    def __init__(self, journal: Journal, orders: Orders, caught: Caught):
        self._journal, self._orders, self._caught = journal, orders, caught
        self._trace: Trace | None = None
        self._refs: list[Any] = []

    def _start_files(self) -> None:
        caught = self._caught
        caught.stem, caught.devices = self._journal.new_stem(), jax.device_count()
        caught.options, caught.import_path = pickle.dumps(program_options()), import_path()

    def _give_up(self, why: str) -> None:
        self._caught.remove_files()
        self._journal.note(Caught(self._caught.function, self._caught.slot, why_not=why))

    def add_call(self, params: Params, arguments: Sequence[Any], has_own_jit: bool = True) -> bool:
        """Write the trace with its arguments, and return whether that worked. If not, the journal has the reason."""
        name, names = self._caught.function.name, (argument_names(params), result_names(params))
        trace = Trace(name, params, list(arguments), *names, has_own_jit, caller=traceback_here())
        size, limit = max(trace.nbytes, sum(map(size_in_bytes, params["jaxpr"].jaxpr.outvars))), self._orders.most_bytes
        if size > limit:
            self._give_up(f"it holds {show_bytes(size)}, and --max-mib allows {show_bytes(limit)}. Raise --max-mib")
            return False
        if 2 * size > room_in(self._orders.folder):
            self._give_up(
                f"its {show_bytes(size)} would fill the temporary folder's disk. Free some space, or set TMPDIR"
            )
            return False
        self._trace, self._refs = trace.without_refs(), refs_of(params, arguments)
        self._start_files()
        if not self._caught.function.is_op and may_need_retraces(params["jaxpr"], self._orders):
            self._trace.retraces = retraces_for(self._trace, params, self._orders)
        try:
            write_whole(self._caught.file("trace"), self._trace.write)
        except OSError as error:
            self._give_up(_no_room(error))
            return False
        except TypeError as error:
            self._give_up(str(error))
            return False
        self._journal.note(self._caught)
        callbacks.recording.extend(self._trace.callbacks)
        return True

    def _stop_recording(self) -> None:
        for entry in self._trace.callbacks if self._trace else ():
            callbacks.recording.remove(entry)

    def add_results(self, results: Sequence[Any]) -> None:
        """Wait for the call's results, and write them.

        If waiting raises an error, that is written instead. The program still gets the error when it waits itself.
        """
        trace = self._trace
        assert trace is not None
        try:
            kept = jax.block_until_ready([*results, *map(ref_contents, self._refs)])
        except Exception as error:
            self.add_error(error)
            return
        self._stop_recording()
        try:
            write_whole(self._caught.file("ending"), lambda file: trace.write_ending(file, kept))
        except OSError as error:
            self._give_up(_no_room(error))

    def add_error(self, error: Exception) -> None:
        self._stop_recording()
        try:
            write_whole(self._caught.file("raised"), lambda file: pickle.dump(outcome_in_users_code(error), file))
        except OSError as problem:
            self._give_up(_no_room(problem))

    def add_refusal(self, error: Exception) -> None:
        """Record an error that jax raised before there was a trace, and whether the call can be traced unsharded."""
        self._start_files()
        if found := python_call():
            with contextlib.suppress(Inconclusive, OSError):  # It is then reported as not known.
                works = in_a_copy(functools.partial(works_unsharded, Call(*found)), arrays_to_share(found[1:]))
                write_whole(self._caught.file("unsharded"), lambda file: pickle.dump(works, file))
        self._journal.note(self._caught)
        self.add_error(error)
