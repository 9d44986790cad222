import optax
from common import AUDIO, STRIDE, put
from flax import nnx


@nnx.jit
def train_step(model, optimizer, audio):
    optimizer.update(model, nnx.grad(lambda model: (model(audio) ** 2).mean())(model))  # guilty


model = nnx.Conv(2, 4, (4,), strides=STRIDE, padding="CAUSAL" if STRIDE == 1 else [(3, 0)], rngs=nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
for _ in range(3):
    train_step(model, optimizer, put(AUDIO, None, "time"))
print(model.kernel[...].sum())
