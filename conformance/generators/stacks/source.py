"""A stack as source text, with where its results must be."""

import ast
import re
import string
from collections.abc import Iterator

from shardcheck.meshes.placement import Spec, show_spec

from ...judging.allowances import bfloat16_rounding, library_rounding
from ..runner import Source
from ..script import EVERY_CHECK, ScriptWriter
from .constructs import CONSTRUCTS
from .context import COLUMNS, ROWS, Context, rows_over
from .cores import NARROW_CORE
from .helpers import HELPERS
from .model import MIDDLES, OPTIONS, TYPES, Stack
from .operands import OPERANDS
from .tops import TOPS

_ARGUMENTS = (
    f"args = np.sin(np.arange({ROWS * COLUMNS}, dtype='f') ** 2).reshape({ROWS}, {COLUMNS}), "
    f"np.cos(np.arange({COLUMNS**2}, dtype='f') ** 2).reshape({COLUMNS}, {COLUMNS}) / 3"
)
_ONLY_SHARDED = re.compile(r"<<(.*?)(?:\|\|(.*?))?>>")


def _filled(text: str, context: Context) -> tuple[str, str]:
    """Returns a layer's text with its names filled in, for the sharded program and for the reference."""
    text = string.Template(text).substitute(context.words())
    tidy = lambda expression: ast.unparse(ast.parse(expression))
    return tidy(_ONLY_SHARDED.sub(r"\1", text)), tidy(_ONLY_SHARDED.sub(r"\2", text))


class _Definitions:
    """Names for the lambdas of one stack. Two that would have the same name and another text are numbered."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}

    def name_for(self, name: str, text: str) -> str:
        numbered = (name, *(f"{name}_{number}" for number in range(2, len(self.texts) + 2)))
        return next(free for free in numbered if self.texts.setdefault(free, text) == text)

    def of_both(self, name: str, head: str, text: str, context: Context) -> tuple[str, str]:
        """The name of a layer in the sharded program, and in the reference."""
        sharded, plain = (f"{head}: {expression}" for expression in _filled(text, context))
        return self.name_for(name, sharded), self.name_for(name if plain == sharded else f"plain_{name}", plain)


def _functions(stack: Stack) -> tuple[str, str, str]:
    """The definitions, the sharded program, and the reference."""
    names, wrapper = _Definitions(), "lambda f: lambda x, w"
    *contexts, innermost = stack.contexts()
    sharded, plain = names.of_both("core", "lambda x, w", MIDDLES[stack.core].text, innermost)
    for level, context in reversed(list(zip(stack.levels, contexts))):
        if level.name in CONSTRUCTS and "<<" not in level.layer.text:
            text = f"{wrapper}: {_filled(level.layer.text, context)[0]}"
            outer, plain_outer = names.name_for(f"under_{level.name}", text), ""
        else:
            outer, plain_outer = names.of_both(f"under_{level.name}", wrapper, level.layer.text, context)
        if level.operands:
            text = OPERANDS[level.operands].text
            passing, _ = names.of_both(f"passing_{level.operands}", f"lambda wrap: {wrapper}", text, context)
            outer, plain_outer = f"{passing}({outer})", f"{passing}({plain_outer or 'lambda f: f'})"
        sharded, plain = f"{outer}({sharded})", f"{plain_outer}({plain})" if plain_outer else plain
    top, plain_top = names.of_both("top", wrapper, TOPS[stack.top].text, stack.outside())
    definitions = "".join(f"{name} = {text}\n" for name, text in names.texts.items())
    return definitions, f"{top}({sharded})", f"{plain_top}({plain})"


def _helpers_for(text: str) -> Iterator[str]:
    """Yields the helpers that a text mentions, each after the helpers that it uses itself."""
    mentioned = set(re.findall(r"(?<![\w.])\w+(?=\()", text))
    for name, helper in HELPERS.items():
        if name in mentioned:
            yield from _helpers_for(helper.replace(f"{name}(", ""))
            yield helper


def _placed_by_a_construct(stack: Stack, of_gradient: bool) -> Spec | None:
    """On Auto axes, only a construct at the very edge of the program says where a result is."""
    for level, context in zip(stack.levels, stack.contexts()):
        places = level.layer.places_operand if of_gradient else level.layer.places_result
        if level.operands or not (places or level.layer.is_transparent):
            return None
        if places:
            return places(context)
    return None


def result_specs(stack: Stack) -> tuple[Spec | None, ...]:
    """Returns where the rows must be, and then the gradient of `w` if there is one. None means anywhere."""
    outside = stack.outside()
    count = 2 if TOPS[stack.top].enter(outside).in_reverse else 1
    if not outside.auto:  # A result has the type of `x`, and a gradient that of its operand.
        return (rows_over(outside.split), ())[:count]
    if stack.top in ("forward", "grad"):
        return (_placed_by_a_construct(stack, of_gradient=stack.top == "grad"), None)[:count]
    return (None,) * count


def source_of(stack: Stack) -> Source:
    types = TYPES[stack.types]
    definitions, sharded, unsharded = _functions(stack)
    is_eager = stack.stage == "eager"
    if types.reduced and TOPS[stack.top].enter(stack.outside()).in_reverse:
        # The gradient of a reduced operand leaves the program unreduced, and is summed only then.
        sharded = f"summing({sharded if is_eager else f'jax.jit({sharded})'})"
        is_eager = stack.stage != "lowered"
    whole = stack.outside().words()["whole"]
    specs = f"specs = {whole if types.reduced == 'both' else show_spec(rows_over(types.rows))}, {whole}"
    return Source(
        stack.mesh,
        "\n".join([_ARGUMENTS, specs, *dict.fromkeys(_helpers_for(definitions + sharded)), definitions]),
        sharded,
        unsharded,
        returns_list=True,
        jax_options={OPTIONS[stack.option]: True} if stack.option else {},
        axis_kinds=types.kinds,
        first_release=stack.first_release,
        allowance=bfloat16_rounding if stack.core == NARROW_CORE else library_rounding,
        result_specs=result_specs(stack),
        only_traced=stack.stage == "lowered",
        is_eager=is_eager,
    )


def stack_script(stack: Stack, writer: ScriptWriter) -> str:
    """Returns the script for a stack.

    A stack that is only lowered can fail a check only through its types. Its script shows that by running the stack.
    """
    is_for_a_check = writer.checks and writer.checks != EVERY_CHECK
    return writer.write(source_of(stack.with_values() if is_for_a_check else stack))
