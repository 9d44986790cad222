from types import SimpleNamespace

from shardcheck.checks.steps.frozen_sizes import apply_guess, frozen_sizes
from shardcheck.meshes import MeshSpec


def test_a_size_is_found_beside_a_type_hint():
    given, config = MeshSpec.of("x=4"), SimpleNamespace(shards=4)
    objects = [tuple[int, ...], config]  # A hint's `__dict__` is that of its class, which cannot be written.
    (guess,) = frozen_sizes(objects, given, {}).guesses
    apply_guess(guess, objects, given, MeshSpec.of("x=2"))
    assert config.shards == 2
