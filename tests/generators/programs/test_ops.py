import contextlib

import pytest
from jax import lax
from jax.extend.core import Primitive

from shardcheck.generators.programs.choices import Choices
from shardcheck.generators.programs.execute import check_unsharded, loaded
from shardcheck.generators.programs.generate import framed, with_one_op
from shardcheck.generators.programs.model import Program, Transform
from shardcheck.generators.programs.ops import OPS
from shardcheck.generators.programs.source import source_of
from shardcheck.generators.programs.validity import suits
from shardcheck.jaxpr.reading import jaxpr_of, name_of, walk
from shardcheck.meshes import parse_mesh

UNREACHED = {
    "Plain elementwise: the partitioner treats them as it does exp and add.": """
        acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt ceil clz cos
        cosh cospi digamma eq_to erf erf_inv erfc exp2 exp2m1 expm1 floor fma fmuladd igamma igamma_grad_a igammac le
        le_to lgamma log2 log2p1 lt_to mulhi nextafter not one_minus_square polygamma polynomial population_count pow
        regularized_incomplete_beta round rsqrt shift_left shift_right_arithmetic shift_right_logical sign sin sinh
        sinpi sqrt tan tanh tanpi xor zeta
    """,
    "They have no array to shard, or only stage one out.": "after_all create_token stage",
    "Their bits depend on the backend and the layout, so there is no right value.": "rng_bit_generator rng_uniform",
    "The CPU backend cannot run it.": "ragged_all_to_all",
    "No public function makes it. Gradients of pools use select_and_scatter_add.": "select_and_scatter",
}


def program_of(op, *kinds):
    frame = Program(parse_mesh("2x2"), (), (), transforms=tuple(map(Transform, kinds)))
    frame = framed(Choices.seeded("frame"), frame, "manual") if op.has("body") else frame
    return with_one_op(Choices.seeded(op.name), frame, op) if suits(op, frame) else None


@pytest.mark.parametrize("name", OPS)
def test_reference_agrees_with_jax_on_one_device(shardcheck_devices, name):
    program = program_of(OPS[name])
    assert program.ops == [name]
    check_unsharded(program)


def test_each_primitive_is_reached_or_has_a_reason(shardcheck_devices):
    reached = set()
    for program in filter(None, (program_of(op, *kinds) for op in OPS.values() for kinds in ((), ("grad",), ("jvp",)))):
        with loaded(source_of(program)) as ready:
            for trace in (ready.trace, lambda: ready.unsharded.trace(*ready.args)):
                with contextlib.suppress(Exception):  # A known fault may keep one of the two from being traced.
                    reached |= {name_of(place[-1]) for place in walk(jaxpr_of(trace()))}
                    break
    public = {
        value.name for module in (lax, lax.linalg) for value in vars(module).values() if isinstance(value, Primitive)
    }
    assert public - reached == {name for names in UNREACHED.values() for name in names.split()}
