"""GPT-2: what its blocks hold and use on plain text, and its circuit for indirect objects.

--model is a name on the Hugging Face hub, or a folder, of a GPT-2. The text is the reference manual
that comes with Python. A seed chooses the passages, the prompts and the random weights.

The manual changes with Python's version. Counterfactuals repeat the other name. Which name is
repeated is swapped in the last token before block 9, and the answer before block 11.
"""

import dataclasses
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import rjax
from analysis.claims import Claim, question, spread
from analysis.drawing import CONTROL, band, bars, panels
from analysis.study import Progress, Results, Study, stacked

VARIABLES = {"repeated": "which name is repeated", "answer": "the answer"}
METHODS = {"pca": "PCA", "modes": "causal modes", "closed": "closed form", "refined": "refined"}
METHODS |= {"das": "DAS"}
_TOP = 12


@dataclasses.dataclass(frozen=True)
class Config:
    """`passages` have `length` tokens. Each variable is swapped before its one of `swap_blocks`."""

    model: str = "openai-community/gpt2"
    passages: int = 128
    length: int = 32
    blocks: tuple[int, ...] = (2, 5, 8)
    modes: int = 64
    swapped: int = 512
    pairs: int = 12
    prompts: int = 384
    swap_blocks: tuple[int, ...] = (9, 11)
    refine: int = 8
    das_steps: int = 150
    seeds: tuple[int, ...] = (0, 1, 2)


QUICK = Config(
    passages=16,
    length=8,
    blocks=(8,),
    modes=4,
    pairs=2,
    prompts=80,
    das_steps=5,
    refine=2,
    seeds=(0,),
)


def passages(tokenizer: Any, count: int, length: int, seed: int) -> np.ndarray:
    """With no paragraph twice."""
    parts = dict.fromkeys(
        " ".join(part.split()) for text in topics.values() for part in text.split("\n\n")
    )
    tokens = np.concatenate(tokenizer([f"\n{part}" for part in parts], verbose=False)["input_ids"])
    whole = tokens[: len(tokens) // length * length].reshape(-1, length)
    return np.random.default_rng(seed).choice(whole, count, replace=False)


def measure(config: Config, _: Path, progress: Progress) -> Results:
    if len(config.swap_blocks) != len(VARIABLES):
        raise ValueError("swap_blocks must have one block for each of the two variables")
    from analysis import indirect_objects as ioi  # the stored results are read without PyTorch

    model, tokenizer = ioi.load(config.model)

    def one_seed(seed: int) -> Results:
        control = ioi.untrained(model, seed)
        text = _on_text(
            config,
            model,
            control,
            passages(tokenizer, config.passages, config.length, seed),
            seed,
            progress,
        )
        progress(f"Seed {seed}: ranking and patching the heads")
        pairs = ioi.prompts(tokenizer, config.pairs, seed)
        heads = {
            "ranked": ioi.ranked_heads(model, pairs, steps=5),
            "patched": ioi.patched_heads(model, pairs),
        }
        progress(f"Seed {seed}: swapping the variables")
        given = ioi.prompts(tokenizer, config.prompts, seed)
        last, fresh = (ioi.LastToken(each, given, config.swap_blocks) for each in (model, control))
        chosen = zip(ioi.variables(given).items(), config.swap_blocks, strict=True)
        swaps = {
            n: ioi.accuracies(last, fresh, block, own, config.refine, config.das_steps, seed)
            for (n, own), block in chosen
        }
        return {"text": text, "heads": heads, "swaps": swaps}

    return {"blocks": config.blocks, "modes": config.modes} | stacked(map(one_seed, config.seeds))


def _on_text(
    config: Config, model: Any, control: Any, tokens: np.ndarray, seed: int, progress: Progress
) -> Results:
    found = rjax.trace(
        model,
        tokens,
        layers=[f"h.{block}" for block in config.blocks],
        k=config.modes,
        swapped=config.swapped,
        untrained=control,
        progress=progress,
        key=jax.random.key(seed),
    )
    assert found.control is not None
    names = "present", "by_modes", "by_components"
    return {
        weights: stacked(
            {name: getattr(own, name) for name in names} for own in trace.layers.values()
        )
        for weights, trace in (("trained", found), ("random", found.control))
    }


def claims(results: Results) -> list[Claim]:
    (trained, random), heads = results["text"].values(), results["heads"]
    both = list(zip(heads["ranked"], heads["patched"], strict=True))
    agreement = np.array([np.corrcoef(*pair)[0, 1] for pair in both])
    tops = [
        len(set.intersection(*(set(np.argsort(-np.abs(own))[:_TOP]) for own in pair)))
        for pair in both
    ]
    modes, components = trained["by_modes"].mean(1), trained["by_components"].mean(1)
    return [
        question(
            "GPT-2: are the logits more present in its blocks than with random weights?",
            f"held-out correlation {spread(trained['present'].mean(1), 3)}; random "
            f"{spread(random['present'].mean(1), 3)}",
            trained["present"].mean(1) > random["present"].mean(1),
        ),
        question(
            f"GPT-2, plain text: do {results['modes']} causal modes carry a tenth more of a "
            "block's effect than as many principal components?",
            f"{spread(modes)} against {spread(components)}; with random weights "
            + " against ".join(spread(random[n].mean(1)) for n in ("by_modes", "by_components")),
            modes > 1.1 * components,
        ),
        question(
            "GPT-2, indirect objects: do gradients along the path rank the heads as patching does?",
            f"r = {spread(agreement, 3)}; {spread(tops, 1)} of the top {_TOP} are the same",
            agreement >= 0.95,
        ),
        *(
            question(
                f"GPT-2, indirect objects: does a refined swap of {VARIABLES[name]} come within "
                "0.03 of DAS's accuracy?",
                "; ".join(f"{label} {spread(own[method])}" for method, label in METHODS.items())
                + f"; its score is {spread(own['scores'][:, 0])}, and with random weights "
                + spread(own["scores"][:, 1]),
                own["refined"] >= own["das"] - 0.03,
            )
            for name, own in results["swaps"].items()
        ),
    ]


def draw(figure: Figure, results: Results) -> None:
    text, heads, swaps = panels(figure, 1, 3, height=3.3)
    for color, field, label in (("C0", "by_modes", "causal modes"), ("C1", "by_components", "PCA")):
        band(text, results["blocks"], results["text"]["trained"][field], label, color=color)
        band(
            text,
            results["blocks"],
            results["text"]["random"][field],
            f"{label}, random weights",
            color=color,
            **CONTROL,
        )
    text.set(title=f"Plain text: swapping {results['modes']} directions", xlabel="after block")
    text.set(ylabel="share of the whole effect", ylim=(0, 1), xticks=results["blocks"])
    text.legend()

    ranked, patched = (own.mean(0) for own in results["heads"].values())
    heads.axline((0, 0), slope=1, color="0.8")
    heads.plot(patched, ranked, ".")
    for head in np.argsort(-np.abs(patched))[: _TOP // 2]:
        heads.annotate(" {}.{}".format(*divmod(head, 12)), (patched[head], ranked[head]))
    heads.set(title="Heads: the share of the change", xlabel="by patching", ylabel="from gradients")

    by_method = {
        label: np.transpose([own[m] for own in results["swaps"].values()])
        for m, label in METHODS.items()
    }
    bars(swaps, list(VARIABLES.values()), by_method)
    swaps.set(title="The accuracy of a swap", ylim=(0, 1.3), yticks=np.arange(6) / 5)
    swaps.legend(loc="upper center", ncols=3, columnspacing=0.8, handlelength=1)


STUDY = Study("gpt2", __doc__, Config(), QUICK, measure, claims, draw)

if __name__ == "__main__":
    STUDY.app()
