import pytest

from shardcheck.fuzzing.explorer import Generation
from shardcheck.generators.programs.shrink import shrink, size
from shardcheck.generators.programs.validity import is_valid


@pytest.mark.parametrize("number", range(12))
def test_only_valid_and_smaller_programs_are_tried_and_the_failure_is_kept(number):
    program = Generation(seed=9).fresh(number)
    guilty, accepted = program.ops[-1], [program]

    def still_fails(candidate):
        assert is_valid(candidate) and size(candidate) < size(accepted[-1])
        if guilty in candidate.ops:
            accepted.append(candidate)
        return guilty in candidate.ops

    smallest = shrink(program, still_fails)
    assert smallest == accepted[-1] and size(smallest) < size(program)
    assert shrink(smallest, still_fails) == smallest
