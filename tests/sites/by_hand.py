"""Tiny Transformers models, and patching by plain hooks to hold rjax against."""

import numpy as np
import torch
import transformers

WORDS, WIDTH, HEADS = 50, 24, 3


def tiny(family, task="ForCausalLM", **sizes):
    """Three blocks, whose weights are large enough for every part to matter."""
    usual = {"vocab_size": WORDS, "hidden_size": WIDTH, "intermediate_size": 40}
    usual |= {"num_hidden_layers": 3, "num_attention_heads": HEADS, "max_position_embeddings": 40}
    usual |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    sizes = {name: size for name, size in (usual | sizes).items() if size is not None}
    torch.manual_seed(0)
    maker = getattr(transformers, f"AutoModel{task}")
    model = maker.from_config(
        transformers.AutoConfig.for_model(family, **sizes), attn_implementation="eager"
    )
    for weights in model.parameters():
        if weights.ndim > 1:
            torch.nn.init.normal_(weights, std=0.2)
    return model.eval()


def texts(count=12, length=9, padding=None):
    """Return inputs, and counterfactuals that differ in their second real token."""
    ids = np.random.default_rng(0).integers(3, WORDS, (count, length))
    other = ids.copy()
    other[:, 1] = 3 + ids[:, 1] % (WORDS - 3)
    missing = np.arange(count) % 4 * bool(padding)
    mask = np.arange(length) < length - missing[:, None]
    shifts = missing * (padding == "left")

    def padded(array):
        return np.stack([np.roll(row, by) for row, by in zip(array * mask, shifts, strict=True)])

    return [
        {"input_ids": padded(each), "attention_mask": padded(mask) * 1} for each in (ids, other)
    ]


def shares(model, inputs, against, y, path, columns=None, where=True):
    """Return the shares of the change in y by g·(h′ − h) and by a swap, with plain hooks.

    The site is a module's output, or some `columns` of its input, at the positions `where`.
    """
    module, seen = model.get_submodule(path), []

    def run(given, change):
        def visit(state):
            seen.append(change(state))
            return seen[-1].clone()

        def after(module, args, value):
            return (visit(value[0]), *value[1:]) if isinstance(value, tuple) else visit(value)

        with (
            module.register_forward_hook(after)
            if columns is None
            else module.register_forward_pre_hook(lambda module, args: visit(args[0]))
        ):
            return y(model(**{name: torch.tensor(array) for name, array in given.items()}))

    new = run(against, torch.clone).detach()
    old = run(inputs, lambda state: state.detach().requires_grad_())
    donor, base = seen
    chosen = torch.zeros_like(base, dtype=bool)
    chosen[..., columns or slice(None)] = True
    if where is not True:
        chosen &= torch.tensor(where).reshape(*base.shape[:-1], 1)
    sign, whole = (new - old).sign().detach(), (new - old).abs().sum()
    (gradient,) = torch.autograd.grad(old, base, sign)
    swapped = run(inputs, lambda state: torch.where(chosen, donor, state))
    found = (gradient * (donor - base))[chosen].sum(), (sign * (swapped - old)).sum()
    return [(each / whole).item() for each in found]
