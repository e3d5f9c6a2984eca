"""A Hugging Face model and its tokenizer, by name or from a folder. None of their code is run."""

import copy
import os
from pathlib import Path
from typing import Any, NamedTuple

# The kinds of model, by how the name of their class ends.
_KINDS = {
    "ForSequenceClassification": "AutoModelForSequenceClassification",
    "ForTokenClassification": "AutoModelForTokenClassification",
    "ForMaskedLM": "AutoModelForMaskedLM",
    "ForCausalLM": "AutoModelForCausalLM",
    "LMHeadModel": "AutoModelForCausalLM",
}


class Pretrained(NamedTuple):
    model: Any
    tokenizer: Any

    @property
    def context(self) -> int:
        """The most tokens that it takes."""
        positions = getattr(self.model.config, "max_position_embeddings", None) or 2**31
        # RoBERTa and its kin count positions from after the padding's id.
        table = getattr(
            getattr(self.model.base_model, "embeddings", None), "position_embeddings", None
        )
        reserved = 0 if getattr(table, "padding_idx", None) is None else table.padding_idx + 1  # pyright: ignore
        return min(positions - reserved, int(self.tokenizer.model_max_length))

    @property
    def labels(self) -> dict[str, int] | None:
        """For a classifier, the place of each class among its logits."""
        if not type(self.model).__name__.endswith("Classification"):
            return None
        return {str(name): int(place) for place, name in self.model.config.id2label.items()}

    def untrained(self, seed: int) -> Any:
        """The same architecture with random weights."""
        torch = _libraries()[0]
        with torch.random.fork_rng([]):
            torch.manual_seed(
                2**31 + seed
            )  # no seed that the model itself may have been drawn with
            fresh = type(self.model)(copy.deepcopy(self.model.config))
        return fresh.to(self.model.device, self.model.dtype)


def load_pretrained(source: str) -> Pretrained:
    """On a GPU if there is one, in the precision that it was saved in; and else in float32."""
    torch, transformers = _libraries()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    safe = {"trust_remote_code": False}
    try:
        config = transformers.AutoConfig.from_pretrained(source, **safe)
    except (OSError, ValueError) as error:
        raise ValueError(_why_not(source, error)) from error
    names = config.architectures or []
    kind = next((own for ending, own in _KINDS.items() for n in names if n.endswith(ending)), None)
    if kind is None or config.is_encoder_decoder:
        raise ValueError(
            f"{source} is a {', '.join(names) or config.model_type}, and not a causal, masked or "
            "classifier model with one stack of blocks; call rjax.trace on it from Python"
        )
    has_gpu = torch.cuda.is_available()
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, **safe)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"{source} has no tokenizer; save it there too, with save_pretrained")
    model, loaded = getattr(transformers, kind).from_pretrained(
        source,
        dtype="auto" if has_gpu else torch.float32,
        attn_implementation="eager",  # a config may name one from the hub, which would be code
        weights_only=True,
        output_loading_info=True,
        **safe,
    )
    if missing := sorted(loaded["missing_keys"]):
        raise ValueError(f"{source} lacks {len(missing)} of its weights, such as {missing[0]}")
    if getattr(model.config, "pad_token_id", None) is None:  # a classifier finds a text's end by it
        known = tokenizer.pad_token_id, tokenizer.eos_token_id, len(tokenizer) - 1
        model.config.pad_token_id = next(each for each in known if each is not None)
    return Pretrained(model.requires_grad_(False).to("cuda" if has_gpu else "cpu"), tokenizer)


def _libraries() -> tuple[Any, Any]:
    os.environ["USE_HUB_KERNELS"] = "NO"  # or Transformers would fetch compiled layers to run
    try:
        import torch  # pyright: ignore[reportMissingImports]
        import transformers  # pyright: ignore[reportMissingImports]
    except ImportError as error:
        raise ValueError(
            f'loading a model needs {error.name}; in a clone of rjax, run: pip install ".[hf]"'
        ) from error
    return torch, transformers


def _why_not(source: str, error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return f"{source} needs code of its own, which rjax never runs; load it for rjax.trace"
    if Path(source).is_dir():
        return f"{source} holds no readable model; write one with save_pretrained ({error})"
    return (
        f"{source} is no folder, and no model of that name was found on the Hugging Face hub; "
        "check the spelling, as in openai-community/gpt2; the network, and HF_TOKEN if it is gated"
    )
