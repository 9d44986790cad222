"""Traces a user's step, and explains the error if jax cannot trace it."""

from dataclasses import replace

import jax

from ...errors import Inconclusive, UsageError
from ...faults.excusing import faults_here
from ...faults.matching import fault_while_tracing
from ...faults.sites import about_known_fault, is_about_sharding, outcome_in_users_code
from ...jaxpr.reading import jaxpr_of, meshes_in
from ...support.text import first_line
from ...workers.contexts import no_mesh
from ...workers.logs import authors_error
from ..engine.call import Call
from ..engine.trace import Trace, trace_of


def works_unsharded(call: Call) -> bool | None:
    """Return whether jax can trace a call with plain arguments, no mesh in context and no shardings on its jit.

    Return None if the function's body has a sharding of its own.
    """
    if call.has_own_jit:
        call = replace(call, function=call.function.__wrapped__)  # type: ignore[attr-defined]
    shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for _, leaf in call.inputs]
    try:
        with no_mesh():
            jaxpr = jaxpr_of(jax.jit(lambda *arrays: call.flat(*arrays)).trace(*shapes))
    except Exception as error:
        return None if is_about_sharding(error) else False
    return None if meshes_in(jaxpr) else True


def _why_not_traced(call: Call, error: Exception) -> str:
    raised = outcome_in_users_code(error)
    known = about_known_fault(fault_while_tracing(faults_here(), raised))
    details = f"\n  {raised.site}\n  {first_line(authors_error(error), 600)}\n{known}".rstrip()
    if works_unsharded(call):
        return f"jax raises an error for the step when it is sharded, but not when it is unsharded:{details}"
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        details += "\nPass values that are not arrays as Python values, and move printing and saving out of the step."
    return f"the step cannot be traced, but must work under jax.jit with these arguments:{details}"


def traced_step(call: Call) -> Trace:
    """Trace a step under the current contexts, or raise a usage error that says why jax cannot."""
    try:
        return trace_of(call, summed=True)
    except Inconclusive:
        raise
    except Exception as error:
        raise UsageError(_why_not_traced(call, error)) from None
