# %% [markdown]
# # A first routing
#
# A hidden state holds many things, and the output uses few of them. **Which features of the input
# reach the output, through the hidden state?** We build a system whose answer we know, and see
# whether rjax finds it.
#
# The input has 12 columns. The system stores the first three, ever less cleanly, and spreads them
# over 32 noisy units. Its first output reads the second stored feature, its second output reads
# the third, and its last output is noise. So the feature that is stored best is never used.

# %%
import matplotlib.pyplot as plt
import numpy as np

import rjax

rng = np.random.default_rng(1)
rows = 800
x = rng.normal(size=(rows, 12))
stored = x[:, :3] + [0.2, 0.6, 1.0] * rng.normal(size=(rows, 3))
h = stored @ rng.normal(size=(3, 32)) + rng.normal(size=(rows, 32))
y = stored[:, [1, 2, 0]] * [1, 1, 0] + [0.3, 1.5, 1.0] * rng.normal(size=(rows, 3))

# %% [markdown]
# ## Route it
#
# `rjax.validate` takes three arrays with aligned rows. It fits a routing on half the rows, and
# tests it on the other half.

# %%
found = rjax.validate(x, h, y, k=3, kernel=rjax.Linear())
rjax.plot(found)
plt.show()

# %% [markdown]
# Read the flow from left to right.
#
# - **σ** is how strongly the input writes each of three features, or *modes*, into H.
# - **τ** is how strongly each of the output's own three modes correlates with H.
# - **R** joins the two: entry (j, k) is the overlap in H of encoder mode j and decoder mode k.
#
# The two thick ribbons run from encoder mode 2 to decoder mode 1, and from 3 to 2. The strongest
# encoder mode hardly feeds either. The third decoder mode is grey: it did not hold up on the
# held-out rows, so its column of R means nothing. Red is positive and blue negative, but the sign
# of a mode is only a convention.
#
# ## What is each mode?
#
# A mode is a function of its view, and `scores` evaluates it on any rows. Here we correlate the
# encoder modes with the columns of the input, on rows that the fit never saw.

# %%
new = np.asarray(found.held_out_rows)
modes = found.routing.scores(x=x[new]).u
meaning = np.abs(np.corrcoef(modes.T, x[new].T)[:3, 3:])
for mode, correlations in enumerate(meaning, start=1):
    print(f"mode {mode}: x[:, {correlations.argmax()}], correlation {correlations.max():.2f}")

# %% [markdown]
# They are the three stored columns, in order. The routing has recovered the wiring.
#
# ## The control: a hidden state that holds nothing
#
# Shuffle the rows of H, and it has nothing to do with either end.

# %%
shuffled = rjax.validate(x, rng.permutation(h), y, k=3, kernel=rjax.Linear())
with np.printoptions(precision=2):
    print("in-sample σ", shuffled.routing.sigma)
    print("held out   ", shuffled.encoder)
    print("p          ", shuffled.p_encoder)

# %% [markdown]
# σ is still about 0.3, because among 12 and 32 columns some mixtures agree by chance. The held-out
# correlations are near 0, and none is significant. **In-sample strengths are not evidence**, and
# the wider the views, the worse they get.
#
# ## A feature that is not linear
#
# Now let the first output be the *square* of a stored feature, and the others noise. A linear
# kernel cannot see that. An RBF kernel on H can.

# %%
squared = np.column_stack([stored[:, 1] ** 2, rng.normal(size=(rows, 2))])
straight = rjax.validate(x, h, squared, k=3, kernel=rjax.Linear())
curved = rjax.validate(x, h, squared, k=3, kernel=(rjax.Linear(), rjax.RBF(), rjax.Linear()))

figure, panels = plt.subplots(1, 2, figsize=(8, 3.2), sharex=True, layout="constrained")
for panel, name, result in zip(panels, ["linear", "RBF"], [straight, curved], strict=True):
    panel.scatter(stored[new, 1], result.routing.scores(h=h[new]).w_tilde[:, 0], s=6)
    title = f"{name}: held out {result.decoder[0]:.2f}, p = {result.p_decoder[0]:.3f}"
    panel.set(title=title, xlabel="the stored feature", ylabel="decoder mode 1, in H")
plt.show()
print(f"coverage {curved.routing.coverage[0]:.2f}")

# %% [markdown]
# Under the RBF kernel, the first decoder mode is the parabola. But its `coverage` is near 0: the
# encoder modes span almost none of it. They are tied to *linear* functions of the input, and a
# square is not among those. So a small R can mean that the path is missing, or that the kernel or
# `k` on the encoder's side left it out.
#
# Next: [your own Flax model](flax_model.py). For look-up, see
# [what σ, τ and R mean](../docs/routing.md) and
# [how to choose a kernel](../docs/routing.md#kernels-ridges-and-methods).
