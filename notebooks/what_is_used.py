# %% [markdown]
# # What does my model use?
#
# A probe finds what a layer holds. It cannot say whether the rest of the network reads it.
# **Which inputs does a network use, and which algorithm does it run?** We train one whose answer we
# know, and see what a correlation says, and what a swap says.
#
# The network learns a (b + c). It also gets a hint, a noisy copy of a, which it has no need for.
# Its first layer mixes the four inputs, its second has only two units, and an MLP does the rest.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx

import rjax


def sample(key: jax.Array, count: int = 128) -> jax.Array:
    a, b, c, noise = jax.random.uniform(key, (4, count), minval=-1.5, maxval=1.5)
    return jnp.stack([a, b, c, a + noise / 2], 1)


def build(rngs: nnx.Rngs) -> nnx.Module:
    mix, narrow = nnx.Linear(4, 16, rngs=rngs), nnx.Linear(16, 2, rngs=rngs)
    return nnx.Sequential(mix, narrow, rjax.models.MLP(2, 1, widths=[64], rngs=rngs))


def loss(model: nnx.Module, x: jax.Array) -> jax.Array:
    return jnp.mean((model(x)[:, 0] - x[:, 0] * (x[:, 1] + x[:, 2])) ** 2)


run = rjax.models.train(
    build,
    sample,
    loss,
    optimizer=optax.adam(optax.cosine_decay_schedule(1e-2, 3000)),
    steps=3000,
)
x = np.asarray(sample(jax.random.key(1), 4000))
a, b, c, hint = x.T
print(f"loss {loss(run.model, x):.4f}")

# %% [markdown]
# ## Present beside used
#
# `causal.effects` needs a layer, and the function from it to the output. It fits a probe for each
# variable on half of the rows. On the other half it estimates how far the output would move if only
# that variable changed, and gives it a word.

# %%
h = rjax.models.capture(run.model, x, layers=["layers.0"])["layers.0"]


def downstream(h: jax.Array) -> jax.Array:
    return rjax.models.patch(run.model, x, replace={"layers.0": h})


variables = {"a": a, "b + c": b + c, "b − c": b - c, "hint": hint}
effects = rjax.causal.effects(variables, h, downstream)
print(effects.verdict)
rjax.plot(effects)
plt.show()

# %% [markdown]
# The first layer holds all four almost perfectly. Only a and b + c are used.
#
# ## The trap
#
# A swap can hold fixed only what you name. The hint alone looks used, since a moves with it. A real
# counterfactual, in which only the hint differs, shows the truth.

# %%
alone = rjax.causal.effects({"hint": hint}, h, downstream)
changed = np.c_[a, b, c, np.roll(hint, 1)]
against = {"hint": rjax.models.capture(run.model, changed, layers=["layers.0"])["layers.0"]}
real = rjax.causal.effects({"hint": hint}, h, downstream, against=against)
for result in (alone, real):
    print(f"{result.used['hint']!r}, from {result.basis['hint']}. {result.reason['hint']}")

# %% [markdown]
# ## With no variables named
#
# `causal.route` takes its decoder from the gradients. A linear correlation hardly sees a product of
# inputs, but the gradients see both of its factors.

# %%
linear = {"k": 4, "kernel": rjax.Linear()}
observed = rjax.route(x, x, run.model(x), **linear)
causal = rjax.causal.route(x, x, run.model, **linear)
print("observed τ", np.asarray(observed.tau).round(2), "causal τ", np.asarray(causal.tau).round(2))

# %% [markdown]
# ## Which algorithm?
#
# The network could add first, or multiply first. `rjax.trace` tests both in every layer, beside the
# untrained network, and writes a page if you call `found.write("out")`.

# %%
found = rjax.trace(
    run.model,
    x,
    layers=["layers.0", "layers.1", "hidden.0"],
    variables={"a": a, "s": b + c, "ab": a * b, "ac": a * c},
    algorithms={"add first": lambda a, s: a * s, "multiply first": lambda ab, ac: ab + ac},
    untrained=run.at(0),
)
print(found.verdict, found.interchange.reason, sep="\n")
rjax.plot(found.interchange)
plt.show()

# %% [markdown]
# The narrow layer holds a and b + c, and a swap of either changes the output as the algorithm
# says. The MLP's units hold their product, but no longer ab and ac apart.
#
# See [what a model uses](../docs/causal.md) for the definitions. Next:
# [a first routing](first_routing.py).
