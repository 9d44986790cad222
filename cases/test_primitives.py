"""The ops that the family `ops` leaves out are correct under constraints on Auto meshes."""

from absl.testing import absltest

from shardcheck.cases.common import is_turn_of
from shardcheck.cases.test_ops import ROTATION
from shardcheck.generators.programs.choices import Choices
from shardcheck.generators.programs.generate import with_one_op
from shardcheck.generators.programs.model import Program, Transform
from shardcheck.generators.programs.ops import OPS
from shardcheck.generators.programs.validity import suits
from shardcheck.meshes import parse_mesh
from shardcheck.suite import Suite, program_case

MESHES = [parse_mesh(name) for name in ("3p", "4x2", "3x2p", "2x3x2")]
# By default an op is run forward, and a gradient is taken where that adds a primitive.
FORMS = {"even": (), "uneven": (), "even-grad": ("grad",), "uneven-grad": ("grad",), "even-jvp": ("jvp",)}


def frame(mesh, form):
    return Program(mesh, (), (), transforms=tuple(map(Transform, FORMS[form])))


def op_forms(mesh, full):
    forms = {}
    for name, op in OPS.items():
        for form in FORMS:
            is_usual = form == "uneven" or (form == "even-grad" and op.weight > 1)
            is_wanted = full or (is_usual and is_turn_of(mesh, f"{name}-{form}", MESHES))
            if is_wanted and name not in ROTATION and suits(op, frame(mesh, form)):
                forms[f"{name}-{form}"] = name, form
    return forms


class Primitives(Suite):
    @program_case(meshes=[mesh.name for mesh in MESHES], where=lambda mesh: True, each=op_forms)
    def test_op(self, mesh, row):
        """With constraints on its operands and result, an op and its derivatives give what one device gives."""
        name, form = row
        choices = Choices.seeded(name, mesh.name, form)
        return with_one_op(choices, frame(mesh, form), OPS[name], even=form.startswith("even"))


if __name__ == "__main__":
    absltest.main()
