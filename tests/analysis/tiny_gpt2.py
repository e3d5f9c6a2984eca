"""A small GPT-2 with random weights, in the layout of the published one."""

import json
import string

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models


def write_tiny_gpt2(folder, width=12, depth=2):
    """Its tokens are characters."""
    vocabulary = {character: number for number, character in enumerate(string.printable)}
    Tokenizer(models.BPE(vocabulary, [])).save(str(folder / "tokenizer.json"))
    sizes = {"n_embd": width, "n_layer": depth, "n_head": 2, "n_positions": 40, "vocab_size": 100}
    (folder / "config.json").write_text(json.dumps(sizes))

    shapes = {"wte.weight": (100, width), "wpe.weight": (40, width)}
    dense = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    modules = {"ln_1": (1,), "ln_2": (1,)} | dense
    modules = {f"h.{i}.{name}": s for i in range(depth) for name, s in modules.items()}
    for name, shape in (modules | {"ln_f": (1,)}).items():
        shapes[f"{name}.weight"] = tuple(width * size for size in shape)
        shapes[f"{name}.bias"] = (width * shape[-1],)
    rng = np.random.default_rng(0)
    tensors = {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
