"""With default settings, `check` catches every usual mistake and passes every correct op."""

import custom_ops
import pytest
from faulty_ops import CATALOGUE, MATRIX, WEIGHT, shape

import shardcheck

QUICK = ("row_mean-missing_psum", "row_mean-sums_padding", "argmax-device_id", "scaling-backward_psum", "stencil")


def param(name, *values):
    return pytest.param(*values, id=name, marks=() if name in QUICK else pytest.mark.slow)


FAULTY = [
    param(f"{make.__name__}-{mistake}", make(mistake), args, options, words)
    for make, args, options, mistakes in CATALOGUE
    for mistake, words in mistakes.items()
]
CORRECT = [param(make.__name__, make(), args, options) for make, args, options, _ in CATALOGUE]
EXAMPLES = [
    ("rms_norm", [MATRIX, WEIGHT], {"grad": True, "communication": "like-reference"}),
    ("stencil", [MATRIX], {}),
    ("matmul", [shape(24, 48, dtype="bfloat16"), shape(48, 12, dtype="bfloat16")], {}),
    ("softmax", [MATRIX], {"grad": True}),
]


@pytest.mark.parametrize(("op", "args", "options", "words"), FAULTY)
def test_mistake_is_caught(op, args, options, words):
    with pytest.raises(AssertionError) as caught:
        shardcheck.check(op, *args, **options)
    assert words in str(caught.value)


@pytest.mark.parametrize(("op", "args", "options"), CORRECT)
def test_same_op_without_the_mistake_passes(op, args, options):
    assert shardcheck.check(op, *args, **options).passed >= 40


@pytest.mark.slow
@pytest.mark.parametrize(("name", "args", "options"), EXAMPLES, ids=[name for name, *_ in EXAMPLES])
def test_example_passes(name, args, options):
    reference = getattr(custom_ops, f"{name}_reference")
    assert shardcheck.check(getattr(custom_ops, name), *args, reference=reference, **options).passed >= 40
