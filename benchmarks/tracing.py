"""Traces of pretrained models, beside their peers: python -m benchmarks.tracing [ROW ...]

It needs ".[hf]". The row `heads` also needs nnsight, and `swaps` pyvene.
"""

import contextlib
import importlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

import rjax
from analysis import indirect_objects as ioi
from analysis.gpt2 import passages
from benchmarks.timing import describe_machine, race, seconds
from rjax.cli.main import app
from rjax.sites.pytorch import hooks
from tests import tiny_models
from tests.crossings import numbers_leaving

GPT2, TOKENS, LENGTH, PAIRS, PROMPTS = "openai-community/gpt2", 8192, 64, 16, 512


def command(*arguments: str) -> None:
    """Run `rjax trace` here, and print the seconds in the model's passes and the peak memory."""
    spent = [0.0]

    @contextlib.contextmanager
    def timed(owner: Any, name: str) -> Iterator[None]:
        inner = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            start, found = time.perf_counter(), inner(*args, **kwargs)
            spent[0] += time.perf_counter() - start
            return found

        with mock.patch.object(owner, name, call):
            yield

    with timed(hooks, "call"), timed(torch.autograd, "grad"):
        app(["trace", *arguments], standalone_mode=False)
    status = Path("/proc/self/status").read_text("ascii")  # getrusage would count the parent's too
    print(spent[0], int(status.partition("VmHWM:")[2].split()[0]) * 1024)


def measured(
    model: str, texts: Iterable[str], folder: Path, *options: str
) -> tuple[float, float, float]:
    """The seconds of a fresh process, imports included; those in the model; and its bytes."""
    with (file := folder / "texts.txt").open("w", encoding="utf-8") as lines:
        lines.writelines(f"{text}\n" for text in texts)
    arguments = [sys.executable, "-m", "benchmarks.tracing", "--", model, file, "--out", folder]
    arguments += options
    start, printed = time.perf_counter(), subprocess.run(arguments, capture_output=True, check=True)
    return time.perf_counter() - start, *map(float, printed.stdout.split()[-2:])  # pyright: ignore[reportReturnType]


def gpt2(folder: Path) -> None:
    tokenizer = ioi.load(GPT2)[1]
    drawn = tokenizer.batch_decode(passages(tokenizer, 2 * TOKENS // LENGTH, LENGTH, 0))
    texts = [" ".join(text.split()) for text in drawn]
    ends = np.cumsum([len(ids) for ids in tokenizer(texts)["input_ids"]])
    texts = texts[: np.searchsorted(ends, TOKENS) + 1]
    whole, model, peak = measured(GPT2, texts, folder)
    print(
        f"GPT-2, {sum(map(len, tokenizer(texts)['input_ids'])):,} tokens: {whole:.0f} s and "
        f"{peak / 1e9:.1f} GB; {model:.0f} s in the model, and {whole - model:.0f} s in all else, "
        f"{whole / model - 1:.2f} of that"
    )


def _random(family: str, **sizes: int) -> Any:
    config = transformers.AutoConfig.for_model(family, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def leaving(_: Path) -> None:
    sizes = {"n_embd": 128, "n_layer": 4, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
    model, counts = _random("gpt2", vocab_size=2000, **sizes), []
    for tokens in (TOKENS, 8 * TOKENS):
        ids = np.random.default_rng(0).integers(2000, size=(tokens // LENGTH, LENGTH))
        with numbers_leaving() as count:
            rjax.trace(model, ids, variables={"first": ids[:, 0] % 2})
        counts += count
    print(
        f"numbers that leave PyTorch: {counts[0]:,} for {TOKENS:,} tokens, and "
        f"{(counts[1] - counts[0]) / (7 * TOKENS):.3f} for each further one"
    )


def passes(_: Path) -> None:
    """Pythia-70M's shape, with random weights. The bare passes skip the weights' gradients."""
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
    model = _random("gpt_neox", vocab_size=50304, num_hidden_layers=6, **sizes)
    ids = np.random.default_rng(0).integers(50304, size=(TOKENS // LENGTH, LENGTH))

    def bare() -> None:
        for batch in torch.tensor(ids).split(8):
            embedded = model.get_input_embeddings()(batch).requires_grad_()
            logits = model(inputs_embeds=embedded, use_cache=False).logits
            torch.autograd.grad(logits, embedded, logits.detach())

    timings = race(
        f"{model.num_parameters() / 1e6:.0f} million parameters, {TOKENS:,} tokens",
        {"forward and backward": bare, "trace": lambda: rjax.trace(model, ids) and None},
        rounds=2,
    )
    print(f"  {timings['trace'].median / timings['forward and backward'].median:.2f} bare passes")


def scaling(folder: Path) -> None:
    model, found = tiny_models.saved("GPT2LMHeadModel", folder / "model"), []
    for count in (4000, 40_000):
        texts = [text for text, *_ in tiny_models.texts(count, 15)]
        found.append(measured(model, texts, folder))
        tokens = sum(len(text.split()) for text in texts)
        print(
            f"a tiny GPT-2, {tokens:,} tokens: {found[-1][0]:.1f} s and {found[-1][2] / 1e6:.0f} MB"
        )
    print("  {:.1f}x the time, {:.2f}x the memory".format(*np.divide(*found[::-1])[::2]))


def large_files(folder: Path) -> None:
    model = tiny_models.saved("GPT2LMHeadModel", folder / "model")
    texts = [text for text, *_ in tiny_models.texts(2000, 60)]
    files = {
        "a small file": texts,
        "1 GB": (f"{text} {number}" for number in range(4400) for text in texts),
        "a line of 50 MB": [*texts[:50], "w1 " * 17_000_000],
    }
    for name, lines in files.items():
        whole, _, peak = measured(model, lines, folder, "--tokens", "4096")
        print(f"{name}, with --tokens: {whole:.0f} s and {peak / 1e6:.0f} MB")


def heads(_: Path) -> None:
    model, tokenizer = ioi.load(GPT2)
    given, rows = ioi.prompts(tokenizer, PAIRS, 0), np.arange(PAIRS)
    found: dict[str, Any] = {}

    def by_nnsight() -> np.ndarray:
        peer = importlib.import_module("nnsight").NNsight(model)
        tokens, flipped = torch.tensor(given.tokens), torch.tensor(given.flipped)
        saved, patched = [], []
        with peer.trace(flipped, logits_to_keep=1):
            for block in peer.transformer.h:
                saved.append(block.attn.c_proj.input.clone())
        for block, head in np.ndindex(12, 12):
            columns = slice(64 * head, 64 * (head + 1))
            with peer.trace(tokens, logits_to_keep=1):
                peer.transformer.h[block].attn.c_proj.input[..., columns] = saved[block][
                    ..., columns
                ]
                patched.append(given.difference(peer.output, rows).mean().item())
        return -np.array(patched)

    jobs = {"rjax": lambda: ioi.ranked_heads(model, given), "nnsight": by_nnsight}
    times = {n: seconds(lambda n=n: found.update({n: jobs[n]()})) for n in ("rjax", "nnsight")}
    print(
        f"144 heads, {PAIRS} pairs: rjax {times['rjax']:.1f} s, nnsight {times['nnsight']:.0f} s, "
        f"{times['nnsight'] / times['rjax']:.0f}x; r = {np.corrcoef(*found.values())[0, 1]:.3f}"
    )


def saturation(_: Path) -> None:
    """A verb's number in DistilGPT-2, where the gradient at the text misleads."""
    model, tokenizer = ioi.load("distilbert/distilgpt2")
    nouns, places = ("key", "author", "pilot", "farmer"), ("cabinet", "table", "garden", "window")
    texts = ([f"The {n}{s} near the {p}" for n in nouns for p in places] for s in ("", "s"))
    pair = [np.array(tokenizer(each)["input_ids"]) for each in texts]
    (are,), (is_,) = tokenizer([" are", " is"])["input_ids"]

    def ranking(steps: int, checked: int) -> Any:
        y = lambda output: output.logits[:, -1, are] - output.logits[:, -1, is_]  # noqa: E731
        return rjax.contrast(model, *pair, layers="mlp", y=y, steps=steps, checked=checked)

    real = ranking(0, 99)
    for steps in (0, 3, 5):
        found = ranking(steps, 0)
        both = np.array([(found[name].estimate, each.swapped) for name, each in real.items()])
        print(
            f"{len(both)} heads and MLPs, steps={steps}: r = {np.corrcoef(both.T)[0, 1]:.2f} with "
            f"real swaps, and at worst off by {np.ptp(both, axis=1).max():.2f}"
        )


def swaps(_: Path) -> None:
    """Both get the same cached activations, and the same function from them to the logits."""
    rotated = importlib.import_module("pyvene.models.interventions").LowRankRotatedSpaceIntervention
    model, tokenizer = ioi.load(GPT2)
    given, blocks = ioi.prompts(tokenizer, PROMPTS, 0), (9, 11)
    own, control = (ioi.LastToken(each, given, blocks) for each in (model, ioi.untrained(model, 0)))
    importlib.import_module("optax")
    for (name, variable), block in zip(ioi.variables(given).items(), blocks, strict=True):
        start, own.passes = time.perf_counter(), 0
        swap = ioi.das(
            own, block, variable, 150, 0, rotated(embed_dim=768, low_rank_dimension=variable.rank)
        )
        accuracy = ioi.subspace_accuracy(own, block, variable, swap)
        print(
            f"{name}, DAS: {accuracy:.2f} in {time.perf_counter() - start:.1f} s, "
            f"{own.passes:,} passes"
        )
        for steps in (0, 8):
            start, own.passes = time.perf_counter(), 0
            found = ioi.interchange(own, control if steps else None, block, variable, refine=steps)
            print(
                f"  refine={steps}: {found.accuracy['value']:.2f} in "
                f"{time.perf_counter() - start:.1f} s"
                f"{', with the control' * bool(steps)}; {own.passes:,} passes of the trained model"
            )


ROWS = {
    row.__name__: row
    for row in (gpt2, leaving, passes, scaling, large_files, heads, saturation, swaps)
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--"]:
        command(*sys.argv[2:])
    else:
        describe_machine("jax", "torch", "transformers")
        for chosen in sys.argv[1:] or ROWS:
            with tempfile.TemporaryDirectory() as scratch:
                ROWS[chosen](Path(scratch))
