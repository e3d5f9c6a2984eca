"""Circuits of GPT-2 beside EAP-IG: python -m benchmarks.circuits [ROW ...]

It needs ".[hf]", and the row `ranking` needs transformer-lens. EAP-IG's own package is not on PyPI,
so that row runs its rule (Hanna et al., 2024) over TransformerLens's hooks.
"""

import csv
import functools
import importlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import rjax
from analysis import gpt2_circuits as study
from analysis import indirect_objects as ioi
from benchmarks.timing import describe_machine
from rjax.sites.adapter import adapter_for
from rjax.sites.edges import PairedRun, checked_wiring
from rjax.sites.inputs import Inputs
from rjax.sites.opening import Choice, opened
from rjax.workflows.tracing.contrast import counterfactuals
from tests.causal import planted_circuit

GPT2, PAIRS, BATCH, STEPS, SEEDS = "openai-community/gpt2", 128, 16, 5, 3


def eap_ig(lens: Any, given: ioi.Prompts, rows: np.ndarray) -> np.ndarray:
    """Return (targets, sources) in rjax's order, by one product for each hook."""
    blocks, heads, width = lens.cfg.n_layers, lens.cfg.n_heads, lens.cfg.d_model
    scores = torch.zeros(blocks * (3 * heads + 1) + 1, 1 + blocks * (heads + 1))
    writers, readers = (
        {"hook_embed": 0},
        {f"blocks.{blocks - 1}.hook_resid_post": (len(scores) - 1, scores.shape[1])},
    )
    for block in range(blocks):
        source, target, name = 1 + block * (heads + 1), block * (3 * heads + 1), f"blocks.{block}"
        writers |= {f"{name}.attn.hook_result": source, f"{name}.hook_mlp_out": source + heads}
        readers |= {
            f"{name}.attn.hook_{p}_input": (target + n * heads, source) for n, p in enumerate("qkv")
        }
        readers[f"{name}.hook_mlp_in"] = target + 3 * heads, source + heads

    def of_batch(index: np.ndarray) -> None:
        tokens, embedded = torch.tensor(given.tokens[index]), {}
        differences = torch.zeros(*tokens.shape, scores.shape[1], width)
        for sign, each in ((1, torch.tensor(given.flipped[index])), (-1, tokens)):

            def note(start: int, value: Any, hook: Any, sign: int = sign) -> None:
                value = value.reshape(*tokens.shape, -1, width)
                differences[:, :, start : start + value.shape[2]] += sign * value
                embedded.setdefault(sign, value[:, :, 0])

            with torch.no_grad():
                lens.run_with_hooks(
                    each,
                    fwd_hooks=[(n, functools.partial(note, at)) for n, at in writers.items()],
                    logits_to_keep=1,
                )

        def score(start: int, seen: int, gradient: Any, hook: Any) -> None:
            gradient = gradient.reshape(*tokens.shape, -1, width)
            found = torch.einsum("bptd,bpsd->ts", gradient, differences[:, :, :seen])
            scores[start : start + len(found), :seen] += found

        for step in range(STEPS):
            point = torch.lerp(embedded[1], embedded[-1], step / STEPS).requires_grad_()
            moved = [("hook_embed", lambda _, hook, point=point: point)]
            with lens.hooks(
                fwd_hooks=moved,
                bwd_hooks=[(n, functools.partial(score, *at)) for n, at in readers.items()],
            ):
                logits = lens(tokens, logits_to_keep=1)
                given.difference(type("Output", (), {"logits": logits}), index).sum().backward()

    for index in np.array_split(rows, len(rows) // BATCH):
        of_batch(index)
    return scores.numpy()


def ranking(_: Path) -> None:
    """Both rank on the same half of the pairs, and their circuits are run on the other half."""
    model, tokenizer = ioi.load(GPT2)
    lens = importlib.import_module("transformer_lens").TransformerBridge.boot_transformers(GPT2)
    for switch in ("attn_result", "split_qkv_input", "hook_mlp_in"):
        getattr(lens.eval().requires_grad_(False), f"set_use_{switch}")(True)
    for seed in range(SEEDS):
        given, stamps, ranked = ioi.prompts(tokenizer, PAIRS, seed), [(time.perf_counter(), "")], []

        def difference(
            output: Any,
            rows: np.ndarray,
            given: Any = given,
            stamps: list = stamps,
            ranked: list = ranked,
        ) -> Any:
            ranked += [*rows] * stamps[-1][1].startswith("Scoring")
            return given.difference(output, rows)

        def progress(line: str, stamps: list = stamps) -> None:
            stamps.append((time.perf_counter(), line))

        ours = study.indirect_objects(
            model, given, seed, y=difference, variables=None, progress=progress
        )
        our_time = next(at for at, line in stamps if line.startswith("Running")) - stamps[0][0]
        start, rows = time.perf_counter(), np.unique(ranked)
        table, their_time = eap_ig(lens, given, rows), time.perf_counter() - start

        subject = opened(
            adapter_for(model, study.LAST_LOGITS),
            Inputs.of(given.tokens, None),
            Choice(y=given.difference),
        )
        wiring, others = (
            checked_wiring(subject, model),
            counterfactuals(subject, given.flipped, None),
        )
        run = PairedRun(subject, wiring, np.setdiff1d(np.arange(PAIRS), rows), others)
        theirs, sign = -table[wiring.edges[1], wiring.edges[0]], (run.other_y - run.y).sign()
        order = np.argsort(-np.abs(theirs))
        whole, tops = (run.other_y - run.y).abs().sum(), np.geomspace(64, 4096, 121).astype(int)
        losses = ((n, sign * (run.y_with(order[:n]) - run.y) / whole) for n in tops)
        top, lost = next(pair for pair in losses if abs(pair[1].sum()) <= 0.2)
        agreement = np.corrcoef(ours.edges.shares[:, 0, 0], -table[tuple(ours.edges.ends.T[::-1])])[
            0, 1
        ]
        print(
            f"seed {seed}: {len(ours.kept)} edges with a misfit of {ours.misfit:.2f}, ranked in "
            f"{our_time:.1f} s; EAP-IG {len(wiring.connected(order[:top]))} with "
            f"{lost.abs().sum():.2f}, in {their_time:.1f} s; scores' r = {agreement:.3f}",
            flush=True,
        )


def command(folder: Path) -> None:
    """A fresh process, with its imports and its page."""
    tokenizer = ioi.load(GPT2)[1]
    given = ioi.prompts(tokenizer, PAIRS, 0)
    names = np.array(ioi.NAMES)[[given.answers, given.names[np.arange(PAIRS), given.repeated]]]
    columns = {
        "text": tokenizer.batch_decode(given.tokens),
        "flipped": tokenizer.batch_decode(given.flipped),
    }
    columns |= {"name": names[0], "flipped_name": names[1]}
    columns |= {"position": given.repeated, "flipped_position": 1 - given.repeated}
    with (file := folder / "pairs.csv").open("w", encoding="utf-8", newline="") as table:
        csv.writer(table).writerows([columns, *zip(*columns.values(), strict=True)])
    for variables in ([], ["--variable", "position", "--variable", "name"]):
        arguments = [sys.executable, "-m", "benchmarks.tracing", "--", GPT2, file, "--out", folder]
        arguments += ["--y", "name,flipped_name", "--against", "flipped", "--circuit", *variables]
        start, printed = (
            time.perf_counter(),
            subprocess.run(arguments, capture_output=True, check=True),
        )
        seconds, peak = time.perf_counter() - start, float(printed.stdout.split()[-1])
        print(
            f"{len(variables) // 2} variables: {seconds:.0f} s and {peak / 1e9:.1f} GB",
            flush=True,
        )


def coverage(_: Path) -> None:
    """The planted edge carries none of a, but its gradient goes with a, so chance in W counts."""
    model, hits = planted_circuit.model(), []
    for seed in range(60):
        (tokens, old), (others, new) = (planted_circuit.sample(2 * seed + n, PAIRS) for n in (0, 1))
        options: dict[str, Any] = {
            "variables": {"a": (old["a"], new["a"])},
            "routed": 0,
            "tolerance": 0.9,
        }
        found = rjax.circuit(model, tokens, others, y=planted_circuit.y, **options)
        share = found.edges[planted_circuit.B_PATH[1]].carries["a"]
        hits.append(share.low < 0 < share.high)
    print(f"90% intervals of a share cover it in {np.mean(hits):.0%} of {len(hits)} data sets")


ROWS = {row.__name__: row for row in (ranking, command, coverage)}

if __name__ == "__main__":
    describe_machine("jax", "torch", "transformers")
    for chosen in sys.argv[1:] or ROWS:
        with tempfile.TemporaryDirectory() as scratch:
            ROWS[chosen](Path(scratch))
