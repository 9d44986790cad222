"""Single ops are correct inside shard_map, on Explicit meshes, and when only their batch dimension is sharded."""

from dataclasses import replace

from absl.testing import absltest, parameterized

from shardcheck.cases.common import is_turn_of
from shardcheck.generators.programs.choices import Choices
from shardcheck.generators.programs.generate import framed, with_one_op
from shardcheck.generators.programs.model import Input, Program, Step, Transform
from shardcheck.generators.programs.ops import OPS
from shardcheck.generators.programs.validity import suits
from shardcheck.meshes import parse_mesh
from shardcheck.suite import Suite, program_case, several_axes

MESHES = [parse_mesh(name) for name in ("3p", "2x2")]
ANY_MESH = {"meshes": [mesh.name for mesh in MESHES], "where": lambda mesh: 1 < mesh.size <= 12}
# The transform, and whether it is inside the body.
DERIVATIVES = {
    "plain": (None, 0),
    "grad": ("grad", 0),
    "inner_grad": ("grad", 1),
    "jvp": ("jvp", 0),
    "vmap": ("vmap", 0),
}
# Ops whose rules have to know which values vary over the mesh.
HIGHER_ORDER = ("switch", "while", "scan_closure", "remat", "custom_vjp", "ref_add", "cg", "bicgstab", "root", "solve")


def frame(mesh, mode, form="plain"):
    kind, inner = DERIVATIVES[form]
    transforms = (Transform(kind, 2 if kind == "vmap" else 0),) if kind else ()
    return framed(Choices.seeded("frame"), Program(mesh, (), (), transforms=transforms), mode, inner)


def one_op(mesh, mode, name, form="plain"):
    return with_one_op(Choices.seeded(name, mesh.name, mode), frame(mesh, mode, form), OPS[name])


def is_usual_in_body(op, form, sharing):
    """Return whether the default run has this form. Most faults are in gradients with replicated operands.

    A per-device branch can hang in such a gradient, so the family `varying` tests that instead.
    """
    if op.name.startswith("device_cond") or op.name == "device_switch":
        return sharing == "own" and form in ("plain", "grad")
    if op.has("body") or op.name in HIGHER_ORDER:
        return (form, sharing) in (("plain", "own"), ("grad", "last_shared")) or (
            op.weight > 2 and form == "inner_grad" and sharing == "own"
        )
    return False


def body_forms(mesh, full):
    forms = {}
    for name, op in OPS.items():
        for form in DERIVATIVES:
            for sharing in ("own", "first_shared", "last_shared"):
                label = f"{name}-{form}-{sharing}"
                is_usual = is_usual_in_body(op, form, sharing) and is_turn_of(mesh, label, MESHES)
                is_wanted = is_usual or (full and (op.has("body") or is_turn_of(mesh, label, MESHES * 3 + MESHES[:1])))
                if is_wanted and suits(op, frame(mesh, "manual", form)):
                    forms[label] = name, form, sharing
    return forms


def forms_in(mode, least_weight):
    """By default each op of that weight is run forward, on one of the meshes. --full adds the rest."""

    def table(mesh, full):
        rows = [(op, form) for op in OPS.values() for form in ("plain", "grad") if suits(op, frame(mesh, mode, form))]
        is_usual = lambda op, form: form == "plain" and op.weight >= least_weight and is_turn_of(mesh, op.name, MESHES)
        return {f"{op.name}-{form}": (op.name, form) for op, form in rows if full or is_usual(op, form)}

    return table


class Modes(Suite):
    @program_case(**ANY_MESH, each=body_forms, timeout=20)
    def test_in_body(self, mesh, row):
        """With check_vma on, an op and its derivatives are correct on replicated and per-device operands."""
        name, form, sharing = row
        program = one_op(mesh, "manual", name, form)
        chosen = {"own": None, "first_shared": 0, "last_shared": len(program.inputs) - 1}[sharing]
        inputs = tuple(replace(item, shared=number == chosen) for number, item in enumerate(program.inputs))
        transforms = tuple(
            replace(t, number=chosen or 0) if t.kind in ("grad", "jvp") else t for t in program.transforms
        )
        return replace(program, inputs=inputs, transforms=transforms, out=())

    @program_case(**ANY_MESH, each=forms_in("explicit", least_weight=2))
    def test_explicit(self, mesh, row):
        """On an Explicit mesh, an op is correct and sharded as its type says, or jax raises a clear error."""
        return one_op(mesh, "explicit", *row)

    @program_case(meshes=["2x2"], where=several_axes, each=forms_in("mixed", least_weight=4))
    def test_mixed(self, mesh, row):
        """On a mesh of Explicit and Auto axes, an op is correct, or jax raises a clear error."""
        return one_op(mesh, "mixed", *row)

    @program_case(**ANY_MESH, each=forms_in("local", least_weight=3))
    def test_batch_only(self, mesh, row):
        """An op that is mapped over a sharded batch dimension needs no collective."""
        return one_op(mesh, "local", *row)

    @program_case(**ANY_MESH, each=forms_in("local-explicit", least_weight=1))
    def test_batch_only_explicit(self, mesh, row):
        """On an Explicit mesh, an op that is mapped over a sharded batch is accepted and needs no collective."""
        return one_op(mesh, "local-explicit", *row)

    @program_case(meshes=["4x2x1", "2x3x1"], where=lambda mesh: len(mesh.names) == 3 and mesh.shape[2] == 1)
    @parameterized.product(under=("plain", "grad"), pinned=("none", "manual_axis"))
    def test_manual_axis_of_size_1(self, mesh, under, pinned):
        """A shard_map that is manual on an axis of size 1 alone keeps its result's layout."""
        first, second, manual = mesh.names
        pad = Step("pad", (0,), {"widths": ((4, 0, 0), (4, 4, 0)), "value": 7})
        steps = pad, Step("flip", (1,), {"axes": (0, 1)}, (second, first))
        inner = (Transform("grad"),) if under == "grad" else ()
        inputs = (Input((2, 7), (second, first), placed=(manual,)),)
        return Program(
            mesh,
            inputs,
            steps,
            () if pinned == "none" else (None, manual),
            (*inner, Transform("shard_map", axis=manual)),
        )


if __name__ == "__main__":
    absltest.main()
