"""Which array of a PyTorch model's output is Y, and whether it is the logits of one softmax."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rjax.sites.pytorch.hooks import first_tensor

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


def _parts(output: Any) -> Mapping[str, Any]:
    if isinstance(output, Mapping):
        return output
    return {"logits": output.logits} if hasattr(output, "logits") else {}
