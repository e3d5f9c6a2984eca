# %% [markdown]
# # From a circuit to a steered generation
#
# DistilGPT-2 follows "Mary went to the park because" with "she", and "John …" with "he".
# **Along which path does the name's gender reach the pronoun, and can we change it on the way?**
# This needs `pip install ".[hf]"`, and downloads the model.
#
# Each prompt gets a counterfactual with another name, of the other gender. So two things change in
# every pair: the gender, and whether the name starts early in the alphabet. The second is our
# control, which no edge should carry.

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rjax

model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")

women = ["Mary", "Anna", "Kate", "Alice", "Sarah", "Lisa", "Emma", "Rachel"]
men = ["John", "Tom", "James", "Dan", "Paul", "Mark", "Bob", "Steve"]
rng = np.random.default_rng(0)
is_man, places = rng.integers(2, size=96), rng.choice(["park", "store", "office", "bank"], 96)
names, others = (np.array([women, men])[s, rng.integers(8, size=96)] for s in (is_man, 1 - is_man))


def tokens_for(people: np.ndarray) -> np.ndarray:
    texts = [f"Then {who} went to the {to} because" for who, to in zip(people, places, strict=True)]
    return np.array(tokenizer(texts)["input_ids"])


def she_over_he(output: object) -> torch.Tensor:
    she, he = tokenizer(" she he")["input_ids"]
    return output.logits[:, -1, she] - output.logits[:, -1, he]


genders = np.array(["female", "male"])
variables = {"gender": (genders[is_man], genders[1 - is_man]), "early": (names < "L", others < "L")}
prompts, asked = tokens_for(names), {"y": she_over_he, "options": {"logits_to_keep": 1}}

# %% [markdown]
# ## Which edges?
#
# `circuit` scores every edge on half of the pairs. On the other half it runs the largest ones
# alone, with all other edges taken from the counterfactual, until they give 0.8 of the change.

# %%
found = rjax.circuit(model, prompts, tokens_for(others), variables=variables, **asked)
print(found.kept)
print("faithfulness", found.faithfulness[len(found.kept)], "random", found.random[len(found.kept)])
rjax.plot(found)
plt.show()

# %% [markdown]
# A few dozen of 7,588 edges suffice, and as many random ones do nothing. The large edges carry
# the gender, and not the control.
#
# ## Where is it, and when?
#
# A trace with the same pairs maps each variable by layer and position.

# %%
traced = rjax.trace(
    model,
    prompts,
    at=1,  # the name
    variables={name: old for name, (old, _) in variables.items()},
    against=tokens_for(others),
    in_against={name: new for name, (_, new) in variables.items()},
    **asked,
)
rjax.plot(traced.maps["gender"])
plt.show()

# %% [markdown]
# The gender stays at the name in the early blocks, and then moves to the last token. So an edit
# at the name must come before that.
#
# ## Change it
#
# Each variable has a direction in each layer. `set` gives the variable a value there, and
# `models.edited` keeps that edit in place while the model writes. The prompt is a new one.

# %%
directions = traced.layers["transformer.h.1"].effects.directions
edits = {"male": directions["gender"].set("male"), "control": directions["early"].set(True)}
prompt, written = tokenizer("Then Susan drove to the beach because", return_tensors="pt"), {}
for label, edit in ({"intact": lambda h: h} | edits).items():
    with rjax.models.edited(model, {"h.1": edit}) as steered:
        tokens = steered.generate(**prompt, max_new_tokens=10, do_sample=False, pad_token_id=0)
    written[label] = tokenizer.decode(tokens[0])
    print(f"{label:8}{written[label]!r}")

# %% [markdown]
# Setting the gender changes the pronoun, and setting the control does not. The edit acts at every
# position, though the direction was fitted at names alone, so read what a steered model writes
# before you trust it.
