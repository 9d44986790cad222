"""A sample in one sharded setting, as source text."""

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from shardcheck.meshes import MeshSpec

from ...compat.features import FIRST_WITH_EXPLICIT_TYPES, FIRST_WITH_VARYING_TYPES
from ...judging import refusals
from ...judging.allowances import library_rounding
from ..runner import Source
from .sample import NUMBERS, OPERANDS, Sample, operands_of


class Setting(enum.Enum):
    BODY = enum.auto()  # In a shard_map's body, on each device's own operands.
    VMAP = enum.auto()  # Under vmap, over a sharded batch of operands.
    DIRECT = enum.auto()  # On operands that are split along one of their own dimensions.


_GRADIENT = """\
loss = lambda rs: sum((jnp.sin(r).real.sum() for r in rs if jnp.issubdtype(r.dtype, jnp.inexact)), jnp.float32(0))
gradient = lambda function: lambda *a: jax.tree.leaves(jax.grad(lambda *a: loss(function(*a)), {floats})(*a))
"""


@dataclass(frozen=True)
class Attempt:
    """One program of a trial. A `local` one is a direct call that has been found to need no collective."""

    call: str
    gradient: bool = False
    local: bool = False


def as_example(attempts: Iterable[Attempt]) -> list[tuple[str, str]]:
    """Converts attempts to an outcome's `example`, so that a message can name the call and a script can hold it."""
    label = lambda attempt: f"{'local ' * attempt.local}{'gradient' if attempt.gradient else 'call'}"
    return [(label(attempt), attempt.call) for attempt in attempts]


def from_example(example: Iterable[tuple[str, str]]) -> list[Attempt]:
    return [Attempt(call, "gradient" in label, "local" in label) for label, call in example]


@dataclass(frozen=True)
class Trial:
    """One function or layer in one sharded setting.

    `shared` is the position of an operand that is replicated, and `split` says which dimension a direct call splits.
    Without `values`, its programs are only traced.
    """

    sample: Sample
    mesh: MeshSpec
    setting: Setting
    explicit: bool = False
    shared: int | None = None
    split: str = ""
    values: bool = False
    check_vma: bool = True

    @property
    def label(self) -> str:
        sharing = {None: "", 0: "first_shared", -1: "last_shared"}[self.shared]
        return "-".join(filter(None, (self.sample.name, sharing, self.split, "values" * self.values)))

    @property
    def first_release(self) -> str:
        if self.explicit:
            return FIRST_WITH_EXPLICIT_TYPES
        return FIRST_WITH_VARYING_TYPES if self.setting is Setting.BODY else "0"

    @property
    def shows_in_types(self) -> bool:
        """Whether the sharding appears in the types. On Auto axes it does not, so the trace is as if unsharded."""
        return self.explicit or self.setting is Setting.BODY

    def attempts(self) -> Iterator[Attempt]:
        yield Attempt(self.sample.call)
        if self._floats(self.sample.call):
            yield Attempt(self.sample.call, gradient=True)
        if self.shared is None:
            yield from map(Attempt, self.sample.others)

    def _names(self, call: str) -> tuple[str, ...]:
        return ("params", *operands_of(call)) if self.sample.library else operands_of(call)

    def _floats(self, call: str) -> tuple[int, ...]:
        is_float = lambda name: not name.endswith("_int") and name not in ("mask", "flag", "key")
        return tuple(number for number, name in enumerate(self._names(call)) if is_float(name))

    def _mapped(self, call: str) -> list[str]:
        names = list(operands_of(call)) if self.setting is not Setting.DIRECT else []
        if self.shared is not None:
            del names[self.shared]
        return names

    def _arguments(self, call: str) -> str:
        axis, names = repr(self.mesh.names[0]), ", ".join(self._names(call))
        if self.setting is not Setting.DIRECT:
            specs = [f"P({axis})" if name in self._mapped(call) else "P()" for name in operands_of(call)]
            return f"args, specs = ({names},), ({', '.join(specs)},)\n"
        features, space = (1, -1) if self.sample.channels_first else (-1, 1)
        dim = {"features": features, "space": space}.get(self.split, 0)
        specs = [f"split({name}, {dim})" for name in operands_of(call)]
        if self.sample.library:  # Features are split in the weights too, as for tensor parallelism.
            spec = f"split(a, {0 if self.sample.channels_first else -1})" if self.split == "features" else "P()"
            specs.insert(0, f"jax.tree.map(lambda a: {spec}, params)")
        return (
            "def split(a, dim):\n"
            f"    divides = a.ndim > max(dim, 0) and a.shape[dim] % {self.mesh.size} == 0\n"
            f"    return P(*[None] * (dim % a.ndim), {axis}) if divides else P()\n"
            f"args, specs = ({names},), ({', '.join(specs)},)\n"
        )

    def _programs(self, call: str) -> str:
        names, mapped = self._names(call), self._mapped(call)
        if self.setting is Setting.DIRECT:
            return "sharded = unsharded = f\n"
        if self.setting is Setting.VMAP:
            return f"sharded = unsharded = jax.vmap(f, {tuple(0 if name in mapped else None for name in names)})\n"
        everything, own = ", ".join(names), ", ".join(mapped)
        blocks = ", ".join(f"{name}[0]" if name in mapped else name for name in names)
        options = f"out_specs=P({self.mesh.names[0]!r})" + ("" if self.check_vma else ", check_vma=False")
        body = f"lambda {everything}: [r[None] for r in f({blocks})]"
        return (
            f"sharded = jax.shard_map({body}, mesh=mesh, in_specs=specs, {options})\n"
            f"unsharded = lambda {everything}: lax.map(lambda own: (lambda {own}: f({everything}))(*own), ({own},))\n"
        )

    def operands(self, call: str) -> str:
        """Defines the arrays, and what else the call needs."""
        batch = lambda name: f"{self.mesh.size}, " if name in self._mapped(call) else ""
        names = operands_of(call)
        arrays = ", ".join(OPERANDS[name].format(batch=batch(name)) for name in names)
        return f"{NUMBERS}{', '.join(names)} = {arrays}\n{self.sample.setup}"

    def _refusals(self) -> str:
        """Returns the pattern of the allowed errors.

        A mapped call leaves no layout for jax to guess, so only a direct call may be rejected for its layout.
        """
        if not self.shows_in_types:
            return ""
        anywhere = f"{refusals.NOT_IMPLEMENTED}|{refusals.DELIBERATE}"
        return f"{anywhere}|{refusals.OF_THE_CALLERS_LAYOUT}" if self.setting is Setting.DIRECT else anywhere

    def source(self, attempt: Attempt, with_operands: bool = True) -> Source:
        """Returns the source of one attempt.

        Without `with_operands`, the caller must supply the names that `operands` defines, which are slow to make for a
        layer.
        """
        call, names = attempt.call, ", ".join(self._names(attempt.call))
        text = f"f = lambda {names}: [jnp.asarray(r) for r in jax.tree.leaves({call})]\n"
        text += f"{self._arguments(call)}{self._programs(call)}"
        if attempt.gradient:
            text += _GRADIENT.format(floats=self._floats(call))
        # A mapped call needs no collective, but for the sum that the gradient of a replicated operand is.
        is_local = self.setting is not Setting.DIRECT and (self.shared is None or not attempt.gradient)
        return Source(
            self.mesh,
            self.operands(call) + text if with_operands else text,
            sharded="gradient(sharded)" if attempt.gradient else "sharded",
            unsharded="gradient(unsharded)" if attempt.gradient else "unsharded",
            returns_list=True,
            axis_kinds=("Explicit",) * len(self.mesh.names) if self.explicit else (),
            first_release=self.first_release,
            allowance=library_rounding,
            result_spec="typed" if self.explicit else None,
            collectives="votes" if is_local or attempt.local else "any",
            refusals=self._refusals(),
            late_refusals=self._refusals(),
            only_traced=not self.values,
        )
