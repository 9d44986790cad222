"""The same tests twice: as cases, and as plain tests of absl, where `on` is a stand-in."""

import functools
import inspect

import numpy as np
from absl.testing import parameterized
from hypothesis import Phase, assume, example, given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

from shardcheck import Suite, case


class Refusal(KeyError):
    pass


def without_on(method):
    @functools.wraps(method)
    def plain(self, *args, **kwargs):
        method(self, None, *args, **kwargs)

    own, _, *others = inspect.signature(method).parameters.values()
    plain.__signature__ = inspect.Signature([own, *others])
    return plain


def body(mark):
    @given(b=st.text(), a=st.integers())
    @example(1, "s")
    @mark
    def test_order(self, on, a, b):
        assert isinstance(a, int)

    @example(0).xfail(raises=LookupError)
    @example(-1).xfail(raises=(ZeroDivisionError, AssertionError))
    @example(-2).xfail()
    @example(0).xfail(condition=True, reason="why")
    @given(st.integers(1, 3))
    @mark
    def test_expected_errors(self, on, a):
        if a == 0:
            raise Refusal
        assert a > 0

    @given(st.integers(1, 3))
    @example(9).xfail()
    @mark
    def test_xfail_that_passes(self, on, a):
        assert a > 0

    @given(st.integers(1, 3))
    @example(0).xfail(raises=KeyError)
    @mark
    def test_xfail_of_another_kind(self, on, a):
        assert 1 / a

    @given(st.integers(1, 3))
    @example(0)
    @mark
    def test_failing_example(self, on, a):
        assert a > 0

    @given(st.integers(1, 3))
    @example(0)
    @mark
    def test_rejected_example(self, on, a):
        assume(a)
        assert a > 0

    @settings(phases=[Phase.generate])
    @given(st.integers(1, 3))
    @example(0)
    @mark
    def test_examples_turned_off(self, on, a):
        assert a > 0

    @settings(phases=[Phase.explicit])
    @given(st.integers(max_value=0))
    @example(1)
    @mark
    def test_examples_alone(self, on, a):
        assert a > 0

    @given(st.integers(), st.integers())
    @example(1)
    @mark
    def test_too_few_values(self, on, a, b):
        assert isinstance(a, int)

    @parameterized.parameters(b"ab", "cd", [b"ef"], {"value": "gh"})
    @mark
    def test_whole(self, on, value):
        assert len(value) == 2

    @parameterized.parameters(
        np.array([1, 2]), range(3, 5), P("x", "y"), {"first": 5, "second": 6}, {7: 0, 8: 0}.keys()
    )
    @mark
    def test_spread(self, on, first, second):
        assert first < second

    return {name: value for name, value in locals().items() if name.startswith("test")}


Cases = type(Suite)("Cases", (Suite,), {**body(case(modes=["jit"], meshes=["2"])), "__module__": __name__})
Plain = type(parameterized.TestCase)("Plain", (parameterized.TestCase,), body(without_on))
