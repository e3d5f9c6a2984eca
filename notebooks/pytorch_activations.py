# %% [markdown]
# # A PyTorch model
#
# `rjax.trace` takes any `torch.nn.Module`. Here a GRU learns to repeat the token from two steps
# back. **Which past tokens does its state hold, and which does its output use?**
#
# This tutorial needs `pip install ".[hf]"`, or just `torch`.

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
# ## Trace it
#
# A layer goes by its submodule's name. The GRU returns a tuple, as many transformer blocks do, and
# its first item is the state. We look at the last position, and name each of the last five tokens
# as a variable. They are integers, and so categories. No hook outlasts the call.

# %%
tokens = torch.randint(SYMBOLS, (2000, LENGTH))
found = rjax.trace(
    model,
    tokens,
    layers="gru",
    at="last",
    metric="logits",
    variables={f"{lag} back": tokens[:, -1 - lag] for lag in range(5)},
    untrained=untrained,
)
effects, control = (trace.layers["gru"].effects for trace in (found, found.control))
for name, own in (("Trained", effects), ("Untrained", control)):
    rjax.plot(own).axes[0].set_title(name)
plt.show()

# %% [markdown]
# The trained state holds the last three tokens, as it must to answer now and in the next two steps.
# Its output uses the one from two steps back, and hardly any other.
#
# The untrained network is the control. It holds the recent tokens too, ever more faintly, so to
# find a token in a state is no sign of learning. Its output uses the current token most.
#
# ## Activations as tensors
#
# `capture` and `patch` take the same names. Every function of rjax takes tensors by value, in
# bfloat16 too. To analyse them on another machine, keep the axes as (sequences, positions, width).

# %%
with torch.no_grad():
    recorded = rjax.models.capture(model, tokens[:200], layers=["gru[0]", "output"])
tensors = {
    "token": tokens[:200, :-DELAY],
    "state": recorded["gru[0]"][:, DELAY:].bfloat16(),
    "logits": recorded["output"][:, DELAY:],
}
save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, "echo.safetensors")

# %% [markdown]
# ```sh
# rjax route echo.safetensors --x token --h state --y logits --k 3 \
#   --kernel delta,linear,linear --standardize --out out
# ```
#
# A file has no model to run, so that routing is only observed. For a model on the Hugging Face hub,
# [`rjax trace`](../docs/trace.md) needs no Python at all. Next:
# [processes and belief geometry](belief_geometry.py).
