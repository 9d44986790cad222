import os

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardcheck


def test_an_abort_in_an_ordinary_property_is_shrunk():
    @given(st.integers(0, 100))
    @shardcheck.isolated
    def property_of_mine(number):
        assert jax.device_count() == 12
        if number >= 7:
            os.abort()

    with pytest.raises(AssertionError, match="crash: SIGABRT") as caught:
        property_of_mine()
    assert "number=7," in "".join(caught.value.__notes__)
