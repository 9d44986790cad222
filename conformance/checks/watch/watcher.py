"""In a watched process, picks the sharded calls to copy, and counts the others."""

import functools
import hashlib
import os
import re
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from ...compat.spellings import current_mesh, entries_of, is_ref, ref_contents
from ...faults.sites import is_about_sharding
from ...jaxpr.reading import CONSTRAINTS, OLD_PMAP_REFUSAL, name_of, size_in_bytes, walk
from ...jaxpr.staging import Params, as_one_call, device_count_of, names_several_devices, refs_of, shardings_of
from ...support.text import first_line, wildcard
from ..engine.call import Call
from ..engine.trace import shape_of
from .ahead import may_need_retraces, retrace_ahead
from .callers import calling_line, definition_in, function_behind, is_called_by_us, make_jit
from .copying import Copy
from .interception import JitCall
from .orders import Orders
from .spool import MOST_FUNCTIONS, Caught, Function, Journal

MOST_SIGNATURES = 100  # Of one function. Each has a copy on the disk.
_SEVERAL_PROCESSES = (
    "a run over several processes is not supported yet. Run one process, and give it all the devices with --devices"
)
_NO_TRACE = "it ran from an executable with no jaxpr, such as a deserialized one. Call it through jax.jit"


def _shardings(arguments: Any) -> list[Any]:
    arrays = [ref_contents(leaf) if is_ref(leaf) else leaf for leaf in arguments]
    return [array.sharding if isinstance(array, jax.Array) else None for array in arrays]


def _on_several_devices(arguments: Any) -> bool:
    return any(sharding is not None and device_count_of(sharding) > 1 for sharding in _shardings(arguments))


def _splits_something(params: Params, arguments: Sequence[Any]) -> bool:
    """Return whether a call of one of jax's own ops splits any array.

    Each of those ops is a jit. One that has only replicated arrays is not sharded, on however many devices it runs.
    """
    shardings = [sharding for sharding in (*_shardings(arguments), *shardings_of(params)) if sharding is not None]
    typed = [aval.sharding.spec for aval in params["jaxpr"].out_avals if hasattr(aval, "sharding")]
    return (
        not all(sharding.is_fully_replicated for sharding in shardings)
        or any(any(entries_of(spec)) for spec in typed)
        or any(name_of(place[-1]) in (*CONSTRAINTS, "shard_map") for place in walk(params["jaxpr"]))
    )


def _signature(params: Params, arguments: Sequence[Any]) -> tuple:
    """Return everything besides the jaxpr that decides what is compiled, including the mesh in context."""
    given = tuple(value for name, value in params.items() if name != "jaxpr")
    pairs = zip(params["in_shardings"], _shardings(arguments))
    return given, *(own for fixed, own in pairs if not isinstance(fixed, jax.sharding.Sharding))


def _without_harm(method: Callable) -> Callable:
    """Make a method record its errors, so that they neither reach the program nor let a call pass as checked."""

    @functools.wraps(method)
    def guarded(self: Any, *arguments: Any) -> Any:
        try:
            with jax.transfer_guard("allow"):
                return method(self, *arguments)
        except Exception as error:
            self.note_internal_error(error)
            return None

    return guarded


@dataclass
class _Form:
    """One signature of one function, and how many of its calls are still to be copied in this `round`.

    With `numbers`, just those calls of the function are copied, whatever their signature.
    """

    function: Function
    slot: int
    round: int = -1
    copies_left: int = 0
    has_raised: bool = False
    numbers: list[int] | None = None


@dataclass
class _WatchedCall:
    """The `Observation` of one call. `copy` is None if the call is only counted."""

    watcher: "Watcher"
    form: _Form
    copy: Copy | None

    @property
    def wants_more(self) -> bool:
        if self.form.numbers is not None:
            return max(self.form.numbers, default=0) > self.watcher.journal.counts[self.form.slot]
        return self.form.copies_left > 0 or (self.watcher.orders.has_rounds and not self.form.function.is_op)

    def count(self) -> None:
        self.watcher.journal.counts[self.form.slot] += 1

    def note_internal_error(self, error: Exception) -> None:
        self.watcher.note_internal_error(error, self.form.function)

    @_without_harm
    def returned(self, results: Sequence[Any]) -> None:
        if self.copy:
            self.copy.add_results(results)
        self.copy = None  # The fast path keeps this object, which must not keep the arrays.

    @_without_harm
    def raised(self, error: Exception) -> None:
        if self.copy:
            self.copy.add_error(error)
            if not self.form.has_raised:  # The next call may have something to check.
                self.form.copies_left += 1
            self.form.has_raised = True


class Watcher:
    """The `Listener` that picks the calls to copy. It decides once for each signature, at its first call."""

    def __init__(self, orders: Orders):
        self.orders = orders
        self._round = 0
        self._traced_ahead: tuple[Any, Call] | None = None  # The latest jaxpr, with its call.
        self._lock = threading.RLock()
        self._digests: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._slots: dict[Function, int] = {}
        self._by_jaxpr: weakref.WeakKeyDictionary[Any, dict[tuple, _Form | None]] = weakref.WeakKeyDictionary()
        self._by_text: dict[tuple, _Form] = {}
        self._signatures: Counter[Function] = Counter()
        self._noted: set[tuple[Function, str]] = set()
        vars(self).pop("journal", None)

    @functools.cached_property
    def journal(self) -> Journal:
        return Journal(self.orders)

    def next_round(self) -> None:
        """Start a new round, such as a test, in which the next calls of the user's functions count as first calls."""
        self._round += 1
        self._signatures.clear()
        self._noted.clear()

    def _slot(self, function: Function) -> int:
        return self._slots.setdefault(function, min(len(self._slots), MOST_FUNCTIONS - 1))

    def _is_picked(self, function: Function) -> bool:
        names = (
            function.name,
            f"{function.short_file}::{function.name}",
            f"watch/{function.short_file}::{function.name}",
        )
        return not self.orders.only or any(map(wildcard(tuple(self.orders.only)).fullmatch, names))

    def _note_once(self, function: Function, why_not: str) -> None:
        if (function, why_not) not in self._noted:
            self._noted.add((function, why_not))
            is_left_out = not self._is_picked(function)
            self.journal.note(Caught(function, self._slot(function), why_not=why_not, is_left_out=is_left_out))

    def note_internal_error(self, error: Exception, function: Function | None = None) -> None:
        words = f"an internal error of shardcheck, {type(error).__name__}: {first_line(str(error))}. Please report it"
        self._note_once(function or _function_at("a call", None), words)

    def _digest(self, jaxpr: Any) -> bytes:
        if jaxpr not in self._digests:
            self._digests[jaxpr] = hashlib.sha256(str(jaxpr).encode()).digest()
        return self._digests[jaxpr]

    def _form_with_text(self, function: Function, key: tuple) -> _Form:
        return self._by_text.setdefault((function, *key), _Form(function, self._slot(function)))

    def _numbered_form(self, function: Function) -> _Form:
        """Return a form that picks calls by number: for the second run, or for a call that the first only counts."""
        return _Form(function, self._slot(function), numbers=(self.orders.wanted or {}).get(function.key, []))

    def _new_form(self, params: Params, arguments: Sequence[Any]) -> _Form | None:
        """Return the form for a new signature, or None if the call is not sharded or has no result to check."""
        if not any(map(size_in_bytes, params["jaxpr"].jaxpr.outvars)) and not refs_of(params, arguments):
            return None
        is_sharded = _on_several_devices(arguments) or names_several_devices(params)
        if not is_sharded and not self.orders.counts_all:
            return None
        name, definition, is_op = function_behind(params)
        if not is_sharded or self.orders.wanted is not None:
            return None if is_op else self._numbered_form(_function_at(name, definition))
        if is_op and not _splits_something(params, arguments):
            return None
        function = _function_at(name, definition, is_op)
        if is_op:  # A loop that slices batches compiles an op for each offset. Those count as data.
            types = (*params["jaxpr"].in_avals, *params["jaxpr"].out_avals)
            return self._form_with_text(function, (types, _signature(params, arguments)))
        # A function that is jitted anew for each call has a new jaxpr each time. Its text tells whether it is another.
        text = self._digest(params["jaxpr"]) if function in self._slots else b""
        return self._form_with_text(function, (text, _signature(params, arguments)))

    def _takes_a_copy(self, form: _Form) -> bool:
        """Count a call, and return whether to copy it."""
        function = form.function
        self.journal.counts[form.slot] += 1
        if form.numbers is not None:
            return self.journal.counts[form.slot] in form.numbers
        if form.round != self._round and not (function.is_op and form.round >= 0):
            form.round, form.copies_left = self._round, 0
            self._signatures[function] += 1
            if not self._is_picked(function):
                self._note_once(function, "")
            elif jax.process_count() > 1:
                self._note_once(function, _SEVERAL_PROCESSES)
            elif self._signatures[function] > MOST_SIGNATURES:
                self._note_once(
                    function, f"it was compiled more than {MOST_SIGNATURES} times. Use fewer shapes or steps"
                )
            else:
                form.copies_left = self.orders.first
        if not form.copies_left:
            return False
        form.copies_left -= 1
        return True

    def _copy(self, form: _Form) -> Copy:
        return Copy(self.journal, self.orders, Caught(form.function, form.slot, self.journal.counts[form.slot]))

    @_without_harm
    def called(self, params: Params, arguments: Sequence[Any]) -> _WatchedCall | None:
        if is_called_by_us():
            return None
        with self._lock:
            forms, signature = self._by_jaxpr.setdefault(params["jaxpr"], {}), _signature(params, arguments)
            if signature not in forms:
                forms[signature] = self._new_form(params, arguments)
            if (form := forms[signature]) is None:
                return None
            copy = self._copy(form) if self._takes_a_copy(form) else None
        return _WatchedCall(self, form, copy if copy and copy.add_call(params, arguments) else None)

    @_without_harm
    def ran_shard_map(
        self, source: str, arguments: Sequence[Any], steps: list[JitCall], results: Sequence[Any]
    ) -> None:
        is_numbered = not _on_several_devices(results) or self.orders.wanted is not None
        if (is_numbered and not self.orders.counts_all) or is_called_by_us():
            return
        function = _function_at(*definition_in(source))
        with self._lock:
            texts = [self._digest(params["jaxpr"]) for params, _, _ in steps]
            key = *texts, *_shardings(arguments), *_shardings(results)
            form = self._numbered_form(function) if is_numbered else self._form_with_text(function, key)
            copy = self._copy(form) if self._takes_a_copy(form) else None
        if copy and copy.add_call(as_one_call(arguments, steps, results), arguments, has_own_jit=False):
            copy.add_results(results)

    @_without_harm
    def traced_ahead(self, jit: Sequence[Any], args: tuple, kwargs: dict[str, Any], jaxpr: Any) -> None:
        self._traced_ahead = None
        if may_need_retraces(jaxpr, self.orders) and not is_called_by_us():
            self._traced_ahead = jaxpr, Call(make_jit(*jit), args, kwargs).without_values(shape_of)

    @_without_harm
    def lowered(self, jaxpr: Any, params: Params) -> None:
        latest, self._traced_ahead = self._traced_ahead, None
        if latest and latest[0] is jaxpr and self._is_picked(function := _function_at(*function_behind(params))):
            retrace_ahead(function.name, latest[1], params, self.orders)

    @_without_harm
    def ran_unseen(self, name: str) -> None:
        if is_called_by_us():
            return
        name, why_not = ("pmap", OLD_PMAP_REFUSAL) if name == "parallel computation" else (name, _NO_TRACE)
        function = _function_at(re.sub(r"^jit\((.*)\)$", r"\1", name), None)
        with self._lock:
            self.journal.counts[self._slot(function)] += 1
            self._note_once(function, why_not if jax.process_count() == 1 else _SEVERAL_PROCESSES)

    @_without_harm
    def refused(self, source: str, arguments: Any, error: Exception) -> None:
        name, definition = definition_in(source)
        is_sharded = _on_several_devices(jax.tree.leaves(arguments)) or current_mesh() is not None
        if is_called_by_us() or not ((is_sharded and definition) or is_about_sharding(error)):
            return
        function = _function_at(name, definition)
        with self._lock:
            self.journal.counts[self._slot(function)] += 1
            is_new = (function, "refused") not in self._noted and self._is_picked(function)
            self._noted.add((function, "refused"))
        if is_new:
            Copy(self.journal, self.orders, Caught(function, self._slot(function))).add_refusal(error)


def _function_at(name: str, definition: tuple[str, int] | None, is_op: bool = False) -> Function:
    """Identify a function by its definition, or by the line that calls it if the user did not write it."""
    file, line = definition or calling_line()
    return Function(name, os.path.abspath(file), line, is_op)
