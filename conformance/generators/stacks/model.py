"""A stack as data, and whether it is valid."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from packaging.version import Version

from shardcheck.meshes import MeshSpec, parse_mesh

from ...compat.features import FIRST_WITH_VARYING_TYPES
from .constructs import CONSTRUCTS, FIRST_WITH_REDUCED
from .context import Axes, Context, without
from .cores import CORES
from .idioms import IDIOMS
from .layer import Layer
from .operands import OPERANDS
from .tops import TOPS
from .transforms import TRANSFORMS

LAYERS = CONSTRUCTS | TRANSFORMS
MIDDLES = CORES | IDIOMS
# The usual one first. An axis of size 3 and shuffled devices show what a size of 2 would hide.
MESHES = tuple(map(parse_mesh, ("3x2p", "3x1", "1x2", "1x1")))
_WIDENING = ("arrays", "tuples", "trees", "refs")


class Types(NamedTuple):
    """The kinds of the axes `x` and `y`, and those that the rows start on. Without `kinds`, no mesh is in context."""

    kinds: tuple[str, ...]
    rows: Axes = ("x",)
    since: str = FIRST_WITH_VARYING_TYPES
    reduced: Literal["", "w", "both"] = ""


TYPES = {
    "auto": Types((), since="0"),
    "auto_context": Types(("Auto", "Auto")),
    "explicit": Types(("Explicit", "Explicit")),
    "mixed": Types(("Explicit", "Auto")),
    "mixed_tuple": Types(("Auto", "Explicit"), rows=("y", "x"), since="0.7.0"),
    "reduced_w": Types(("Explicit", "Explicit"), since=FIRST_WITH_REDUCED, reduced="w"),
    "reduced_both": Types(("Explicit", "Explicit"), rows=(), since=FIRST_WITH_REDUCED, reduced="both"),
}
OPTIONS = {"checks": "jax_enable_checks"}  # With this, jax checks the types of every jaxpr that it makes.
# The types are traced and lowered; the program is also compiled and run; or it runs op by op, outside any jit.
STAGES = ("lowered", "run", "eager")
# Op by op, each primitive is compiled on its own. A larger stack would take seconds.
MOST_EAGER_LEVELS, _EAGER_TOPS = 2, ("forward", "grad_of_sum")


class StackLevel(NamedTuple):
    """A construct or a transform by its name, and how its operands are passed if they are not plain arrays."""

    name: str
    operands: str = ""

    @property
    def layer(self) -> Layer:
        return LAYERS[self.name]

    def fits(self, context: Context) -> bool:
        if not self.layer.fits(context):
            return False
        if not self.operands:
            return True
        form = OPERANDS[self.operands]
        if form.kind == "closure" and not self.layer.may_close_over:
            return False
        return _WIDENING.index(self.layer.takes) >= _WIDENING.index(form.takes) and bool(form.fits(context))


@dataclass(frozen=True)
class Stack:
    """Constructs and transforms nested around a small function. The `levels` go inwards from `top` to `core`."""

    levels: tuple[StackLevel, ...]
    core: str = "matmul"
    top: str = "forward"
    types: str = "auto"
    mesh: MeshSpec = MESHES[0]
    stage: str = "run"
    option: str = ""

    @property
    def label(self) -> str:
        """The stack's name without its mesh and stage. It reads from the outside in."""
        levels = ("+".join(filter(None, level)) for level in self.levels)
        return "-".join(["+".join(filter(None, (self.types, self.option))), self.top, *levels, self.core])

    def __str__(self) -> str:
        return f"{self.mesh.name}-{self.stage}-{self.label}"

    def with_values(self) -> Self:
        """Returns the same stack, but set to run if it would only be lowered."""
        return replace(self, stage="run") if self.stage == "lowered" else self

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads what `str` gives. Raises `ValueError` unless that is a valid stack."""
        try:
            mesh, stage, setting, top, *names, core = text.split("-")
            types, _, option = setting.partition("+")
            levels = tuple(StackLevel(*name.split("+")) for name in names)
            stack = cls(levels, core, top, types, parse_mesh(mesh), stage, option)
            is_valid = stack.mesh in MESHES and stage in STAGES and option in ("", *OPTIONS) and stack.is_valid()
        except (KeyError, TypeError) as error:
            raise ValueError(f"{text!r} has an unknown part: {error}") from None
        if not is_valid:
            raise ValueError(f"the parts of {text!r} do not fit each other")
        return stack

    def outside(self) -> Context:
        """The context of the `top`."""
        types = TYPES[self.types]
        explicit = tuple(axis for axis, kind in zip("xy", types.kinds) if kind == "Explicit")
        auto = without(("x", "y"), explicit)
        context = Context(self.mesh, bool(types.kinds), auto, explicit, split=without(types.rows, auto))
        if types.reduced == "both":  # That leaves no axis for a construct.
            return replace(context, explicit=(), weights="reduced", has_reduced_rows=True)
        return replace(context, weights="reduced") if types.reduced else context

    def contexts(self) -> Iterator[Context]:
        """Yields the context of each level, and then the context of the core."""
        context = TOPS[self.top].enter(self.outside())
        for level in self.levels:
            yield context
            context = level.layer.enter(context)
        yield context

    def is_valid(self) -> bool:
        if self.stage == "eager" and (len(self.levels) > MOST_EAGER_LEVELS or self.top not in _EAGER_TOPS):
            return False
        if TYPES[self.types].reduced == "both" and self.top == "grad_grad":  # Its loss would be unreduced.
            return False
        contexts = self.contexts()
        return all(level.fits(next(contexts)) for level in self.levels) and bool(
            MIDDLES[self.core].fits(next(contexts))
        )

    @property
    def parts(self) -> list[Layer]:
        operands = [OPERANDS[level.operands] for level in self.levels if level.operands]
        return [TOPS[self.top], *(level.layer for level in self.levels), *operands, MIDDLES[self.core]]

    @property
    def first_release(self) -> str:
        return max([TYPES[self.types].since, *(part.since for part in self.parts)], key=_version)


_version = functools.cache(Version)
