"""A Hugging Face model and its tokenizer, by name or from a folder. None of their code is run."""

import copy
import importlib
import json
import os
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from rjax.numerics.devices import is_out_of_memory, share_gpu

Precision = Literal["auto", "float32", "bfloat16", "float16"]

# The kinds of model, by how the name of their class ends.
_KINDS = {
    "ForSequenceClassification": "AutoModelForSequenceClassification",
    "ForTokenClassification": "AutoModelForTokenClassification",
    "ForMaskedLM": "AutoModelForMaskedLM",
    "ForCausalLM": "AutoModelForCausalLM",
    "LMHeadModel": "AutoModelForCausalLM",
}


_POOLINGS = {
    "cls_token": "cls",
    "mean_tokens": "mean",
    "max_tokens": "max",
    "lasttoken": "lasttoken",
}


class Loading(NamedTuple):
    """None is a CUDA GPU if there is one, in the saved precision; and else the CPU, in float32."""

    device: str | None = None
    dtype: Precision | None = None
    revision: str | None = None


class Pooling(NamedTuple):
    """How an embedder makes one vector of a text's last states."""

    mode: str = "mean"
    normalized: bool = False


class Pretrained(NamedTuple):
    model: Any
    tokenizer: Any
    pooling: Pooling | None = None

    @property
    def decoder_start(self) -> list[int]:
        """For a model that writes with a decoder, the tokens that it always starts from."""
        if not (self.model.config.is_encoder_decoder and self.model.can_generate()):
            return []
        given = self.model.generation_config
        start = (
            self.model.config.pad_token_id
            if given.decoder_start_token_id is None
            else given.decoder_start_token_id
        )
        return [start] if given.forced_bos_token_id is None else [start, given.forced_bos_token_id]

    @property
    def text_config(self) -> Any:
        return self.model.config.get_text_config()

    @property
    def is_causal(self) -> bool:
        return self.model.can_generate() and not self.model.config.is_encoder_decoder

    def prepare_for(self, tokens: np.ndarray) -> None:
        """Check the texts' tokens, and if the model has none for padding, pick one that they lack.

        A classifier finds a text's end by its padding, so that must not be its end token.
        """
        words = self.model.get_input_embeddings().num_embeddings
        if tokens.max() >= words:
            raise ValueError(
                f"the tokenizer gives token {tokens.max()}, and the model has only {words}; "
                "save the model's own tokenizer beside it"
            )
        if getattr(self.text_config, "pad_token_id", None) not in range(words):
            known = [self.tokenizer.pad_token_id, self.tokenizer.unk_token_id, *range(words)]
            taken = {None, *np.unique(tokens).tolist()}
            free = (each for each in known if each not in taken and each < words)
            self.text_config.pad_token_id = next(free, 0)

    @property
    def context(self) -> int:
        """The most tokens that it takes."""
        positions = getattr(self.text_config, "max_position_embeddings", None) or 2**31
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
        """Return the same architecture with random weights."""
        torch = _libraries()[0]
        with torch.random.fork_rng([]):
            torch.manual_seed(
                2**31 + seed
            )  # no seed that the model itself may have been drawn with
            fresh = type(self.model)(copy.deepcopy(self.model.config))
        if len(set((places := getattr(self.model, "hf_device_map", {})).values())) > 1:
            return importlib.import_module("accelerate").dispatch_model(
                fresh.to(self.model.dtype), places
            )
        return fresh.to(self.model.device, self.model.dtype)


def load_pretrained(source: str, loading: Loading = Loading()) -> Pretrained:  # noqa: B008
    try:
        return _loaded(source, loading)
    except _RefusedError:
        raise
    except Exception as error:  # each library that Transformers calls has errors of its own
        raise ValueError(_why_not(source, loading.revision, error)) from error


class _RefusedError(ValueError):
    """It already says what to do."""


def _loaded(source: str, loading: Loading, kind: str | None = None) -> Pretrained:
    torch, transformers = _libraries()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = _checked_device(loading.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if loading.revision is not None and Path(source).is_dir():
        raise _RefusedError(f"--revision picks a version on the hub, and {source} is a folder")
    safe = {"trust_remote_code": False, "revision": loading.revision}
    if (adapter := _json_in(source, "adapter_config.json", loading.revision)) is not None:
        return _with_adapter(source, adapter, loading)
    config = transformers.AutoConfig.from_pretrained(source, **safe)
    if getattr(config, "quantization_config", None):
        raise _RefusedError(
            f"{source} is quantised, and a trace needs its gradients; use the unquantised model"
        )
    has_new_head, (kind, pooling) = (
        bool(kind),
        (kind, None) if kind else _kind_of(source, config, loading.revision),
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, **safe)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise _RefusedError(f"{source} has no tokenizer; save it there too, with save_pretrained")
    is_on_cpu = device == "cpu" or (device == "auto" and not torch.accelerator.is_available())
    model, loaded = getattr(transformers, kind).from_pretrained(
        source,
        dtype=loading.dtype or ("float32" if is_on_cpu else "auto"),
        device_map=None if device == "cpu" else device,
        attn_implementation="eager",  # a config may name one from the hub, which would be code
        weights_only=True,
        output_loading_info=True,
        **safe,
    )
    unused = ("pooler.",) * (pooling is not None) + (
        "score.",
        "classifier.",
        "pre_classifier.",
    ) * has_new_head
    if missing := sorted(key for key in loaded["missing_keys"] if not key.startswith(unused)):
        raise _RefusedError(f"{source} lacks {len(missing)} of its weights, such as {missing[0]}")
    # GPT-2 spells its GELU out in eight steps, each of which is a pass over its widest array.
    for name in [n for n, m in model.named_modules() if type(m).__name__ == "NewGELUActivation"]:
        model.set_submodule(name, torch.nn.GELU("tanh"))
    return Pretrained(model.requires_grad_(False), tokenizer, pooling)


def _with_adapter(source: str, adapter: dict[str, Any], loading: Loading) -> Pretrained:
    """Load an adapter's base model, and merge it in, so that the layers keep their names."""
    try:
        peft = importlib.import_module("peft")
    except ImportError as error:
        raise _RefusedError(f"{source} is an adapter; to load it, run: pip install peft") from error
    kind = {"SEQ_CLS": "Sequence", "TOKEN_CLS": "Token"}.get(adapter.get("task_type") or "")
    base = adapter["base_model_name_or_path"]
    try:
        loaded = _loaded(
            base,
            loading._replace(revision=adapter.get("revision")),
            kind and f"AutoModelFor{kind}Classification",
        )
    except OSError as error:
        raise _RefusedError(f"{source} is an adapter, and {_why_not(base, None, error)}") from error
    model = peft.PeftModel.from_pretrained(loaded.model, source, revision=loading.revision)
    if _json_in(source, "tokenizer_config.json", loading.revision) is not None:
        options = {"trust_remote_code": False, "revision": loading.revision}
        loaded = loaded._replace(
            tokenizer=_libraries()[1].AutoTokenizer.from_pretrained(source, **options)
        )
    return loaded._replace(model=model.merge_and_unload().eval().requires_grad_(False))


def _json_in(source: str, name: str, revision: str | None) -> Any:
    """Return one of a model's files, or None if it has none."""
    try:
        path = _libraries()[1].utils.cached_file(source, name, revision=revision)
    except OSError:
        return None
    return path and json.loads(Path(path).read_bytes())


def _checked_device(device: str) -> str:
    try:
        _libraries()[0].zeros(1, device="cpu" if device == "auto" else device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise _RefusedError(
            f"--device {device} cannot be used ({str(error).splitlines()[0]:.120}); it takes cpu, "
            "cuda, cuda:1, mps, or auto to spread the model"
        ) from error
    share_gpu()
    return device


def _kind_of(source: str, config: Any, revision: str | None) -> tuple[str, Pooling | None]:
    """Return the class that loads a model, and for an embedder its pooling."""
    transformers, names = _libraries()[1], config.architectures or []
    has_encoder = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    if (pooling := _pooling_of(source, revision)) is None:
        for kind in (kind for ending, kind in _KINDS.items() for n in names if n.endswith(ending)):
            return kind, None
        is_generator = any(name.endswith("ForConditionalGeneration") for name in names)
        has_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if is_generator and has_causal and not config.is_encoder_decoder:  # beside a vision tower
            return "AutoModelForCausalLM", None
        is_text_to_text = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        if is_text_to_text and not any(name.endswith("EncoderModel") for name in names):
            return "AutoModelForSeq2SeqLM", None
        is_encoder = has_encoder or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if not is_encoder or not all(name.endswith("Model") for name in names):
            raise _RefusedError(
                f"{source} is a {', '.join(names) or config.model_type}, and not a causal, masked "
                "or classifier model, an embedder or a text-to-text one; call rjax.trace on it "
                "from Python"
            )
    return "AutoModelForTextEncoding" if has_encoder else "AutoModel", pooling or Pooling()


def _pooling_of(source: str, revision: str | None) -> Pooling | None:
    """Read the files in which Sentence Transformers says what follows a model."""
    if (modules := _json_in(source, "modules.json", revision)) is None:
        return None
    steps = {step["type"].rpartition(".")[2]: step["path"] for step in modules}
    given = _json_in(source, f"{steps.get('Pooling')}/config.json", revision) or {}
    modes = [
        name.removeprefix("pooling_mode_")
        for name, on in given.items()
        if on is True and "_mode_" in name
    ]
    modes = [_POOLINGS.get(mode, mode) for mode in modes] or [given.get("pooling_mode")]
    others = steps.keys() - {"Transformer", "Pooling", "Normalize"}
    if others or len(modes) != 1 or modes[0] not in _POOLINGS.values():
        raise _RefusedError(
            f"{source} ends in {', '.join(map(str, others or modes))}, which the command does not "
            "follow; load it as a SentenceTransformer, and call rjax.trace on that from Python"
        )
    return Pooling(str(modes[0]), "Normalize" in steps)


def _libraries() -> tuple[Any, Any]:
    os.environ["USE_HUB_KERNELS"] = "NO"  # or Transformers would fetch compiled layers to run
    try:
        import torch  # pyright: ignore[reportMissingImports]
        import transformers  # pyright: ignore[reportMissingImports]
    except ImportError as error:
        raise _RefusedError(
            f'loading a model needs {error.name}; in a clone of rjax, run: pip install ".[hf]"'
        ) from error
    return torch, transformers


def _why_not(source: str, revision: str | None, error: Exception) -> str:
    said, folder = " ".join(str(error).split()), Path(source).is_dir()
    causes = {
        "trust_remote_code": "needs code of its own, which rjax never runs; load it for rjax.trace",
        "gated repo": "is gated; accept its terms on the hub, and set HF_TOKEN",
        "not recognize this architecture": "is newer than Transformers; upgrade that with pip",
        "ignore_mismatched_sizes": "has weights of other sizes than config.json says; mend that",
        "deserializing header": "has weights that are cut short or damaged; fetch them again",
    }
    for sign, cause in causes.items():
        if sign in said:
            return f"{source} {cause}"
    if is_out_of_memory(error):
        return f"there is too little memory for {source}; give --dtype bfloat16, or --device auto"
    if isinstance(error, ImportError):
        return f"{source} needs a package that is not installed ({said:.300})"
    if folder and not any(Path(source).glob("*config.json")):
        return f"{source} holds no readable model; write one with save_pretrained"
    if folder or not isinstance(error, OSError):
        return f"{source} cannot be loaded ({said:.300}); fetch or save it again"
    if revision is not None:
        return f"the hub has no revision {revision!r} of {source}; check both, and the network"
    return (
        f"{source} is no folder, and no model of that name was found on the Hugging Face hub; "
        "check the spelling, as in openai-community/gpt2; the network, and HF_TOKEN if it is gated"
    )
