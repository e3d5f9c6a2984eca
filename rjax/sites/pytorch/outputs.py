"""Which array of a PyTorch model's output is Y, and whether it is the logits of one softmax."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rjax.numerics.devices import beside
from rjax.sites.pytorch.hooks import first_tensor, map_tensors

_SOFTMAX = "logits", "prediction_logits"
_EMBEDDINGS = "sentence_embedding", "text_embeds", "image_embeds"
_SPAN = "start_logits", "end_logits"
_NO_SOFTMAX = "multi_label_classification", "regression"


def main_tensor(output: Any) -> Tensor:
    """Return the logits, both ends of a span, an embedding, or else what comes first but a loss."""
    parts = _parts(output)
    if is_span(output):
        return torch.stack([parts[name] for name in _SPAN], -1)
    names = [name for name in (*_SOFTMAX, *_EMBEDDINGS, *parts) if name in parts and name != "loss"]
    return first_tensor(parts[names[0]] if names else output)


def is_softmax(output: Any, config: Any) -> bool:
    """Return whether the main tensor is logits whose classes exclude each other."""
    is_named = any(name in _parts(output) for name in _SOFTMAX)
    return is_named and getattr(config, "problem_type", None) not in _NO_SOFTMAX


def is_span(output: Any) -> bool:
    """Return whether the output points into the text: its softmaxes are over the positions."""
    return all(name in _parts(output) for name in _SPAN)


def in_columns(output: Any, columns: np.ndarray, *, has_decoder: bool) -> Any:
    """Return an output with each of the input's positions taken from its entry of `columns`."""
    sequences, (count, length) = np.arange(len(columns))[:, None], columns.shape

    def moved(tensor: Tensor, is_flat: bool = False) -> Tensor:
        index = beside(sequences, tensor), beside(columns, tensor)
        if tensor.ndim == 4 and tensor.shape[2:] == (length, length):  # attention's weights
            return tensor.movedim(1, 3)[index].transpose(1, 2)[index].permute(0, 3, 2, 1)
        has_positions = tensor.shape[:2] == (count, length) and tensor.ndim == 3 - is_flat
        return tensor[index] if has_positions else tensor

    if not isinstance(output, Mapping):
        return output if has_decoder else map_tensors(moved, output)
    output = copy.copy(output)
    for name in [name for name in output if name.startswith("encoder_") or not has_decoder]:
        output[name] = map_tensors(functools.partial(moved, is_flat=name in _SPAN), output[name])  # pyright: ignore[reportIndexIssue]
    return output


def _parts(output: Any) -> Mapping[str, Any]:
    if isinstance(output, Mapping):
        return output
    return {"logits": output.logits} if hasattr(output, "logits") else {}
