"""The outermost layer of a stack, which says what is compared: values, or derivatives up to the second order.

Each gives rows like `x`, and then, if it differentiates in reverse, a matrix like `w`.
"""

from .context import Context, Mode
from .layer import Layer, by_name

_LOSS = "lambda x, w: jnp.sin(f(x, w)).sum()"
_GRAD = f"jax.grad({_LOSS}, (0, 1))"
_GRAD_X = f"jax.grad({_LOSS})"


def _top(name: str, text: str, *modes: Mode, mapped: bool = False) -> Layer:
    """`modes` are those of its derivatives, from the outside in."""

    def enter(context: Context) -> Context:
        context = context.differentiated(*modes)
        return context.mapped() if mapped else context

    return Layer(name, name, text, enter=enter)


TOPS = by_name(
    _top("forward", "[f(x, w)]"),
    _top("grad", f"{_GRAD}(x, w)", "reverse"),
    _top("grad_of_sum", "jax.value_and_grad(lambda x, w: f(x, w).sum(), (0, 1))(x, w)[1]", "reverse"),
    _top("jvp", "[sum(jax.jvp(f, (x, w), (x, w)))]", "forward"),
    _top("grad_grad", f"jax.grad(lambda x, w: ({_GRAD_X}(x, w) * x).sum(), (0, 1))(x, w)", "reverse", "reverse"),
    _top("jvp_grad", f"jax.jvp({_GRAD}, (x, w), (x, w))[1]", "forward", "reverse"),
    _top("grad_jvp", f"jax.grad(lambda x, w: jax.jvp({_LOSS}, (x, w), (x, w))[1], (0, 1))(x, w)", "reverse", "forward"),
    _top("vmap_grad_w", f"[g[1] for g in jax.vmap({_GRAD}, (None, 0))(x, jnp.stack([-w, w]))]", "reverse", mapped=True),
    _top("vmap_grad_x", f"[g[1] for g in jax.vmap({_GRAD}, (0, None))(jnp.stack([-x, x]), w)]", "reverse", mapped=True),
)
