# %% [markdown]
# # Sweeps and streams
#
# Two practical questions. **Which layer, bandwidth and ridge should I look at? And what if the rows
# do not fit in memory?**
#
# Our system has three layers, each a noisy random function of the one before. Its output is a
# noisy function of the last.

# %%
from collections.abc import Iterator

import matplotlib.pyplot as plt
import numpy as np

import rjax

rng = np.random.default_rng(0)
first = rng.normal(size=(3, 32))
later = rng.normal(size=(2, 32, 32)) / 32**0.5
readout = rng.normal(size=(32, 3)) / 32**0.5


def run(rows: int) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
    x = rng.normal(size=(rows, 12))
    layers = [np.tanh(x[:, :3] @ first + 0.5 * rng.normal(size=(rows, 32)))]
    for weights in later:
        layers.append(np.tanh(layers[-1] @ weights + 0.5 * rng.normal(size=(rows, 32))))
    return x, layers, layers[-1] @ readout + 0.3 * rng.normal(size=(rows, 3))


x, layers, y = run(400)

# %% [markdown]
# ## Sweep
#
# `rjax.sweep` routes every layer at every bandwidth and ridge, and does the work that they share
# once. `scales` multiply the median bandwidth on H.

# %%
scales, rhos = [0.25, 1.0, 4.0], [1e-2, 1e-4]
ridges = [rjax.Relative(rho) for rho in rhos]
kernel = (rjax.Linear(), rjax.RBF(), rjax.Linear())
grid = rjax.sweep(x, layers, y, scales=scales, ridges=ridges, k=3, kernel=kernel)
print(grid.sigma.shape)  # layers, scales, ridges, modes
rjax.plot(grid)
plt.show()

# %% [markdown]
# Each row is a layer, and each scale has two columns: the large ridge, then the small one. At
# scales 1 and 4, σ falls with depth and τ rises: later layers hold less of the input, and more of
# the output.
#
# The darkest column, with the narrowest bandwidth and the smallest ridge, is near 1 for every
# layer. It is tempting to report it.
#
# ## The control: score the cells on new rows
#
# We `route` the cells of the middle layer again, and `evaluate` each on new rows. With no new rows
# at hand, `sweep(..., held_out=0.5)` tests every cell on half of those that there are.

# %%
new_x, new_layers, new_y = run(400)
held_out = np.zeros((len(scales), len(ridges)))
for i, j in np.ndindex(held_out.shape):
    cell = (rjax.Linear(), rjax.RBF(scale=scales[i]), rjax.Linear())
    r = rjax.route(x, layers[1], y, k=3, kernel=cell, ridge=ridges[j])
    held_out[i, j] = np.mean(rjax.evaluate(r, new_x, new_layers[1], new_y).decoder)
in_sample = np.mean(grid.tau[1], axis=-1)

figure, panels = plt.subplots(1, 2, figsize=(8, 3.2), sharey=True, layout="constrained")
for j, panel in enumerate(panels):
    panel.semilogx(scales, in_sample[:, j], "o--", label="in-sample τ")
    panel.semilogx(scales, held_out[:, j], "o-", label="held-out correlation")
    panel.set(title=f"relative ridge {rhos[j]:g}", xlabel="scale", ylim=(0, 1.05))
    panel.set_xticks(scales, scales)
    panel.minorticks_off()
panels[1].legend()
plt.show()

# %% [markdown]
# With the large ridge, τ and the held-out correlation agree. With the small one they move in
# opposite directions, and the cell that looked best is among the worst: it has memorised its 400
# rows. **Use a sweep to see how a result depends on these choices, and new rows to choose.**
# `rjax.stats.cross_validate` does that by folds.
#
# ## Stream
#
# `rjax.route_stream` takes any iterable of batches, reads it once, and keeps a state of fixed
# size. Here a generator makes about 20,000 rows, a batch at a time. `Nystrom` approximates the RBF
# kernel with 256 landmarks.


# %%
def batches(count: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    for _ in range(count):
        x, layers, y = run(4096)
        yield x, layers[1], y


options = {"k": 3, "kernel": kernel, "method": rjax.Nystrom(256)}
streamed = rjax.route_stream(batches(5), **options)
evidence = rjax.stream.evaluate(streamed, batches(1))
print(f"in-sample τ {np.mean(streamed.tau):.2f}, held out {np.mean(evidence.decoder):.2f}")
print(f"approximation error {streamed.approximation_error:.2f}, converged {streamed.converged}")

# %% [markdown]
# The result is an ordinary routing. With fifty times the rows, τ agrees with the held-out
# correlation, and that is higher than in any cell above. The landmarks miss 7% of the variance of
# H's features, so more of them might raise it further.
#
# ## A stream that changes
#
# The bandwidth and the landmarks are chosen from the first rows. If the stream is sorted, by topic
# say, they do not suit the rest. Here H moves after two batches. rjax notices, and warns.

# %%
topics = [(x, h + 1.5 * (i >= 2), y) for i, (x, h, y) in enumerate(batches(5))]
drifted = rjax.route_stream(topics, **options)
mended = rjax.route_stream(topics, sample=rjax.stream.sample(topics), **options)
for name, r in {"first rows": drifted, "all rows": mended}.items():
    print(f"sample from {name}: τ {np.mean(r.tau):.2f}, converged {r.converged}")

# %% [markdown]
# A sample drawn from the whole stream mends it, at the cost of one more pass.
#
# For look-up, see [sweeps](../docs/routing.md#sweeps), and
# [streams](../docs/scale.md#streams) for checkpoints
# and for files larger than memory.
