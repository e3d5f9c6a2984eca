# %% [markdown]
# # Activations from PyTorch
#
# rjax needs only arrays, so the model can live in any framework. Here a PyTorch GRU learns to
# repeat the token from two steps back. **Which past tokens does its state hold, and which does its
# output read?**
#
# This tutorial needs `torch`, which rjax does not install.

# %%
import copy

import matplotlib.pyplot as plt
import numpy as np
import torch
from safetensors.torch import save_file

import rjax

SYMBOLS, LENGTH, DELAY = 4, 12, 2


class Echo(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(SYMBOLS, 8)
        self.gru = torch.nn.GRU(8, 32, batch_first=True)
        self.head = torch.nn.Linear(32, SYMBOLS)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.gru(self.embed(tokens))[0])


torch.manual_seed(0)
model = Echo()
untrained = copy.deepcopy(model)
for _ in range(300):
    batch = torch.randint(SYMBOLS, (32, LENGTH))
    loss = torch.nn.functional.cross_entropy(model(batch)[:, DELAY:].mT, batch[:, :-DELAY])
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= parameter.grad
print(f"loss {loss.item():.3f}, against {np.log(SYMBOLS):.3f} for guessing")

# %% [markdown]
# ## Record with forward hooks
#
# A hook sees the output of its module. A GRU returns a tuple, as many transformer blocks do, and
# we want its first item.


# %%
def record(model: torch.nn.Module, tokens: torch.Tensor, *names: str) -> dict[str, torch.Tensor]:
    found = {}

    def keep(name: str) -> torch.utils.hooks.RemovableHandle:
        def hook(module: torch.nn.Module, inputs: tuple, output: torch.Tensor | tuple) -> None:
            found[name] = output[0] if isinstance(output, tuple) else output

        return model.get_submodule(name).register_forward_hook(hook)

    handles = [keep(name) for name in names]
    with torch.no_grad():
        model(tokens)
    for handle in handles:
        handle.remove()
    return found


tokens = torch.randint(SYMBOLS, (200, LENGTH))
recorded = record(model, tokens, "gru", "head")
print({name: tuple(tensor.shape) for name, tensor in recorded.items()})

# %% [markdown]
# ## Hand the tensors to rjax
#
# Tensors go in as they are, in bfloat16 too. rjax takes their values, so no gradient flows back to
# PyTorch. Three things are up to you:
#
# - **Rows.** Each position of each sequence is a row, so flatten the first two axes. We drop the
#   first five positions, so that every row has five tokens behind it.
# - **Groups.** Rows of one sequence are not independent. With `groups`, whole sequences are held
#   out and permuted; without it, the p-values can be far too small.
# - **Kernels.** Token ids are labels, and take `Delta`. Activations take `Standardized(Linear())`,
#   so that a few loud units do not hide the rest.

# %%
SKIP = 5
lags = range(SKIP + 1)
groups = torch.arange(len(tokens)).repeat_interleave(LENGTH - SKIP)
linear = rjax.Standardized(rjax.Linear())


def route_lags(recorded: dict[str, torch.Tensor]) -> list:
    h, y = (recorded[name][:, SKIP:].flatten(0, 1) for name in ["gru", "head"])
    kernel = (rjax.Delta(SYMBOLS), linear, linear)
    pasts = [tokens[:, SKIP - lag : LENGTH - lag].flatten() for lag in lags]
    return [rjax.validate(x, h, y, groups=groups, k=3, kernel=kernel) for x in pasts]


found = {
    "trained": route_lags(recorded),
    "untrained": route_lags(record(untrained, tokens, "gru", "head")),
}

# %% [markdown]
# Four symbols give three modes. We ask about the token as a whole, so we average over
# them. `coverage` is the share of a decoder mode that the encoder modes span: here, how much
# of what the output reads is the state's record of that token.

# %%
held = {name: [np.mean(v.encoder) for v in row] for name, row in found.items()}
read = {name: [np.mean(v.routing.coverage) for v in row] for name, row in found.items()}

figure, panels = plt.subplots(1, 2, figsize=(8, 3.2), sharey=True, layout="constrained")
titles = ["Held in the state: held-out correlation", "Read by the output: coverage"]
for panel, title, curves in zip(panels, titles, [held, read], strict=True):
    for name, curve in curves.items():
        panel.plot(lags, curve, "o-", label=name)
    panel.set(title=title, xlabel="tokens back")
panels[1].legend()
plt.show()

# %% [markdown]
# The trained state holds the last three tokens, as it must to answer now and in the next two steps,
# and a fading trace of older ones. Its output reads the one from two steps back, and little else.
#
# The untrained network is the control. It holds the recent tokens too, so finding a token in a
# state is no sign of learning. What training changed most is the right panel: the untrained output
# reads the current token most, and each older one less.
#
# ## Write a file for the command
#
# Often the model runs on one machine and the analysis on another. Keep the axes as
# (sequences, positions, width), and the command takes the sequences as groups. safetensors stores
# bfloat16, which NumPy cannot, and wants contiguous tensors.

# %%
tensors = {
    "token": tokens[:, SKIP - DELAY : LENGTH - DELAY],
    "state": recorded["gru"][:, SKIP:].bfloat16(),
    "logits": recorded["head"][:, SKIP:],
}
save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, "echo.safetensors")

# %% [markdown]
# ```sh
# rjax route echo.safetensors --x token --h state --y logits --k 3 \
#   --kernel delta,linear,linear --standardize --out out
# ```
#
# This writes `out/report.html`, with intervals and each mode's top rows. See
# [the command](../docs/command.md), and [held-out evidence](../docs/validation.md) for other kinds
# of dependence between rows. Next: [processes and belief geometry](belief_geometry.py).
