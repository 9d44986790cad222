import equinox as eqx
import jax
from common import AUDIO, STRIDE, put


@eqx.filter_jit(donate="all")
def train_step(model, audio):
    gradient = eqx.filter_grad(lambda model: (jax.vmap(model)(audio) ** 2).mean())(model)  # guilty
    return eqx.apply_updates(model, jax.tree.map(lambda leaf: -0.1 * leaf, gradient))


model = put(eqx.nn.Conv1d(2, 4, 4, STRIDE, [(3, 0)], key=jax.random.key(0)))
for _ in range(3):
    model = train_step(model, put(AUDIO.swapaxes(1, 2), None, None, "time"))
print(model.weight.sum())
