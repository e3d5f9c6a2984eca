# %% [markdown]
# # Processes and belief geometry
#
# When tokens come from a hidden Markov model, we know what an ideal predictor keeps in mind: its
# *belief*, the probability of each hidden state given the tokens so far. **Does a network that is
# trained to predict those tokens hold the belief?**
#
# Mess3 has three states and three symbols. A process's methods take one sequence, and `vmap`
# batches them.

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np
from flax import nnx

import rjax

process = rjax.processes.mess3(x=0.05, alpha=0.85)
keys = jax.random.split(jax.random.key(0), 512)
tokens = jax.vmap(lambda key: process.sample(key, 11))(keys)
beliefs = jax.vmap(process.beliefs)(tokens)  # row t has read t tokens
with np.printoptions(precision=2):
    print(f"after {tokens[0]}, the belief is {beliefs[0, -1]}")

# %% [markdown]
# ## Train a network on it
#
# The process also knows the least loss that any predictor can reach.


# %%
def build(rngs: nnx.Rngs) -> nnx.Module:
    return rjax.models.GRU(3, width=16, rngs=rngs)


run = rjax.train_on_process(build, process, length=12, steps=500, learning_rate=0.01)
final_loss = run.history["loss"][0, -1]
print(f"loss {final_loss:.3f}, optimum {run.optimum:.3f}, guessing {np.log(3):.3f}")

# %% [markdown]
# ## Read the belief from the state
#
# A belief over three states is a point in a triangle. We fit a linear map from the GRU's state to
# that point, and draw predictions for prefixes that the map was not fitted on. `run.at(0)` is the
# same network before training.

# %%
clouds, scores = {"true beliefs": beliefs}, {}
for name, model in {"trained": run.model, "untrained": run.at(0)}.items():
    state = rjax.models.capture(model, tokens, layers=["hidden.0"])["hidden.0"]
    probe = rjax.stats.linear_probe(state, beliefs, tokens)
    scores[name] = float(probe.r2)
    clouds[f"{name}, R² {probe.r2:.3f}"] = probe.predictions

corners = np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])
colours = np.reshape(beliefs, (-1, 3))
figure, panels = plt.subplots(1, 3, figsize=(9, 3.3), sharex=True, sharey=True, layout="tight")
for panel, (title, cloud) in zip(panels, clouds.items(), strict=True):
    panel.fill(*corners.T, fill=False, edgecolor="grey")
    panel.scatter(*(np.reshape(cloud, (-1, 3)) @ corners).T, c=colours, s=2, linewidths=0)
    panel.set(title=title, aspect=1)
    panel.set_axis_off()
plt.show()

# %% [markdown]
# Each point is a prefix, coloured by its true belief. The trained network gives a blurred copy of
# the true picture, with R² of 0.99. But the untrained network reaches 0.96, and its picture is a
# triangle with the right colours too. A belief depends mostly on the last few tokens, and any
# recurrent state holds those. **The picture alone does not show that anything was learned.**
#
# ## The controls
#
# `rjax.probe_model` runs the probe beside every control.

# %%
probes = rjax.probe_model(run, process, sequences=512)
controls = ["r2", "untrained", "shuffled", "decoy", "ngram", "next_token"]
for name in controls:
    print(f"{name:10} {getattr(probes, name).item():6.3f}")
beyond = probes.beyond["ngram"].item(), probes.untrained_beyond["ngram"].item()
print("beyond the last three tokens: trained {:.2f}, untrained {:.2f}".format(*beyond))

# %% [markdown]
# | Control | What it says here |
# |---|---|
# | `untrained`, `ngram` | The untrained state, or just the last three tokens, gives most of R². |
# | `shuffled` | It is 0, so nothing leaks between the folds. |
# | `decoy` | The beliefs of an unrelated process can be read too: the state holds the past. |
# | `next_token` | In Mess3 the next-token distribution fixes the belief, so this is 1. |
#
# The last line is the evidence. Of the part of the belief that the last three tokens leave
# unexplained, the trained state holds about 80%, and the untrained one about 40%.
#
# What Mess3 cannot show is that a network keeps *more* than it needs for the next token. That takes
# a process whose beliefs differ where its next tokens do not, such as `rjax.processes.rrxor()`.
#
# ## From the past, through the state, to the future
#
# A probe needs to be told what to look for. A routing does not. `rjax.route_model` takes the last
# four tokens as X and the next two as Y, and holds out whole sequences.

# %%
found = rjax.route_model(run, process, "hidden.0", past=4, future=2, k=4)
rjax.plot(found)
plt.show()

# %%
control = rjax.route_model(run.at(0), process, "hidden.0", past=4, future=2, k=4, length=12)
for name, result in {"trained": found, "untrained": control}.items():
    with np.printoptions(precision=3, suppress=True):
        print(f"{name:10} held out {result.decoder}, p {result.p_decoder}")

# %% [markdown]
# The state holds at least four features of the past, and just two reach the future. That is the
# dimension of the triangle, found without being told the beliefs. By the symmetry of Mess3 the two
# are nearly tied, so read their 2 × 2 block of R as a whole: it is a rotation or a reflection, and
# the future shares the plane that the past writes most strongly.
#
# The untrained network has two such modes as well. Their number is a fact about the process, and
# not about training.
#
# Next: [sweeps and streams](sweeps_and_streams.py). For look-up, see
# [processes](../docs/processes.md) and [probes](../docs/models.md#probes).
