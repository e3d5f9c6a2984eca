# %% [markdown]
# # Your own Flax model, and a gradient through routing
#
# **Does a network's output depend on a shortcut, and can we train that path away?**
#
# The target is a noisy function of one input, the *cause*. In the training data a second input,
# the *shortcut*, leaks the target. In the *shifted* data it is independent of everything.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx

import rjax

rng = np.random.default_rng(0)


def draw(rows: int, *, leak: bool) -> tuple[np.ndarray, np.ndarray]:
    cause, other, noise, blur = rng.normal(size=(4, rows)).astype(np.float32)
    target = np.tanh(2 * cause) + 0.3 * noise
    shortcut = target + 0.2 * blur if leak else other
    return np.column_stack([cause, shortcut]), target


inputs, targets = draw(512, leak=True)
shifted, shifted_targets = draw(1024, leak=False)
unlabelled, _ = draw(512, leak=False)


class Network(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.body = nnx.Sequential(nnx.Linear(2, 32, rngs=rngs), nnx.tanh)
        self.head = nnx.Linear(32, 1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.body(x))[:, 0]


# %% [markdown]
# ## Capture a layer
#
# The model needs no change. `rjax.models.capture` takes the path of any submodule, or `output`.


# %%
def views(model: Network, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    found = rjax.models.capture(model, x, layers=["body", "output"])
    return found["body"], found["output"]


untrained = Network(nnx.Rngs(0))
print([view.shape for view in views(untrained, inputs)])

# %% [markdown]
# ## Put the path in the loss
#
# Take the shortcut alone as X. With one mode on each side, the path from it through the layer to
# the output has weight σRτ. `rjax.route` works under `jit` and `grad`, so the square of that
# weight can be a penalty.
#
# It is measured on inputs whose two columns are independent, and needs no labels for them. On the
# training inputs the shortcut is correlated with the cause, and routing could not tell them apart.

# %%
options = {"k": 1, "kernel": rjax.Linear()}


def loss(model: Network, strength: float) -> jax.Array:
    r = rjax.route(unlabelled[:, 1], *views(model, unlabelled), **options)
    path = r.sigma[0] * r.R[0, 0] * r.tau[0]
    return jnp.mean((model(inputs) - targets) ** 2) + strength * path**2


@nnx.jit
def step(model: Network, optimizer: nnx.Optimizer, strength: float) -> None:
    optimizer.update(model, nnx.grad(loss)(model, strength))


adam = optax.adam(0.02)


def train(strength: float) -> Network:
    model = nnx.clone(untrained)
    optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)
    for _ in range(200):
        step(model, optimizer, strength)
    return model


networks = {"untrained": untrained, "trained": train(0.0), "penalised": train(3.0)}

# %% [markdown]
# ## Look again, on fresh rows
#
# A penalty can be met on its own rows and nowhere else, so we route on the shifted data, which no
# network has seen. The untrained network is the control.

# %%
held, paths = {}, {}
for name, model in networks.items():
    found = [rjax.validate(column, *views(model, shifted), **options) for column in shifted.T]
    held[name] = [float(v.encoder[0]) for v in found]
    paths[name] = [abs(float(v.routing.R[0, 0])) for v in found]

figure, panels = plt.subplots(1, 2, figsize=(8, 3.2), sharey=True, layout="constrained")
titles = ["Held in the layer: held-out correlation", "Shared with the output: |R|"]
for panel, title, values in zip(panels, titles, [held, paths], strict=True):
    for column, label in enumerate(["cause", "shortcut"]):
        heights = [pair[column] for pair in values.values()]
        panel.bar(np.arange(3) + 0.4 * column - 0.2, heights, 0.38, label=label)
    panel.set(title=title, xticks=range(3), xticklabels=list(values))
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
plt.show()

# %% [markdown]
# On the left, every network holds both inputs almost perfectly, even the untrained one. That is
# all that a probe would tell us, and it says nothing about what was learned.
#
# On the right they differ. The trained output goes with the shortcut more than the cause. The
# penalised one still holds the shortcut, but its R for it is 0. The untrained network has paths
# too, by chance: a large R does not show that a path was learned.
#
# ## Does it behave as the routing says?
#
# A measure that was trained against is no longer a fair test. So we also check the behaviour, and
# intervene: hold the cause fixed, and move the shortcut.

# %%
errors = {}
for name, model in networks.items():
    errors[name] = [
        float(np.mean((model(x) - target) ** 2))
        for x, target in [(inputs, targets), (shifted, shifted_targets)]
    ]
    print(f"{name:10} error in training {errors[name][0]:.2f}, shifted {errors[name][1]:.2f}")

along = np.linspace(-2, 2, 512, dtype=np.float32)
figure, panels = plt.subplots(1, 2, figsize=(8, 3.2), sharey=True, layout="constrained")
for panel, name in zip(panels, ["trained", "penalised"], strict=True):
    for cause in [1, -1]:
        x = np.column_stack([np.full_like(along, cause), along])
        panel.plot(along, networks[name](x), label=f"cause = {cause}")
    panel.set(title=name, xlabel="shortcut", ylabel="output")
panels[0].legend()
plt.show()

# %% [markdown]
# The penalty helped: it more than halves the error on the shifted data. But it did not remove the
# shortcut. From the cause alone, the least possible error is the noise's variance of 0.09, and the
# penalised network is still far below that in training.
#
# The picture shows how. The output now rises with the shortcut on one side and falls on the other,
# so the two are uncorrelated, and that is all that a linear kernel asks. **A penalty removes the
# paths that its kernels can see, and no others.**
#
# With more modes, choose a loss that is [safe at a tie](../docs/routing.md#jit-vmap-and-grad).
# Linen models, patching and a ready training loop are in [networks](../docs/models.md).
# Next: [a PyTorch model](pytorch_activations.py).
