"""GPT-2's circuits for indirect objects and for greater-than, beside the published ones.

--model is a name on the Hugging Face hub, or a folder, of GPT-2 small. A seed chooses the prompts.
"""

import dataclasses
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import rjax
from analysis.claims import Claim, claim, question, spread
from analysis.drawing import bars, panels
from analysis.study import Progress, Results, Study, stacked

# The heads of Wang et al. (2022), by their class; and the later parts of Hanna et al. (2023).
INDIRECT = {
    "previous token": "2.2 4.11",
    "duplicate token": "0.1 0.10 3.0",
    "induction": "5.5 5.8 5.9 6.9",
    "S-inhibition": "7.3 7.9 8.6 8.10",
    "name mover": "9.6 9.9 10.0",
    "negative": "10.7 11.10",
    "backup": "9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9",
}
GREATER = {"heads": "5.1 5.5 6.1 6.9 7.10 8.8 8.11 9.1", "MLPs": "8.mlp 9.mlp 10.mlp 11.mlp"}
NOUNS = "war", "reign", "dynasty", "voyage", "siege", "plague", "journey", "alliance"
LAST_LOGITS: dict[str, Any] = {"logits_to_keep": 1}


@dataclasses.dataclass(frozen=True)
class Config:
    model: str = "openai-community/gpt2"
    pairs: int = 128
    seeds: tuple[int, ...] = (0, 1, 2)


def short(name: str) -> str:
    """Return "9.6" for a head or its query, and "8.mlp" for an MLP."""
    return ".".join(re.findall(r"\d+|mlp", name)) or name


def carried(edges: list[Any]) -> Results:
    """The share of several edges' summed score that each variable has."""
    whole = sum(edge.score for edge in edges)
    return {n: sum(e.score * e.carries[n] for e in edges) / whole for n in edges[0].carries}


def between(found: Any, sources: str, targets: str | None = None, part: str = "") -> list[Any]:
    """The edges from some parts to others, or to any."""
    ends = (
        [n for n in found.edges.sources if short(n) in sources.split()],
        {
            n
            for n in found.edges.targets
            if n.endswith(part) and (targets is None or short(n) in targets.split())
        },
    )
    return [edge for edge in found.edges if edge.source in ends[0] and edge.target in ends[1]]


def indirect_objects(model: Any, given: Any, seed: int, **options: Any) -> Any:
    """The counterfactual repeats the other name, which changes both variables at once."""
    other = given.names[np.arange(len(given.names)), given.repeated]
    variables = {"position": (given.repeated, 1 - given.repeated), "name": (given.answers, other)}
    options = {"y": given.difference, "variables": variables, "options": LAST_LOGITS} | options
    return rjax.circuit(
        model, given.tokens, given.flipped, routed=0, key=jax.random.key(seed), **options
    )


def _one_at_a_time(model: Any, given: Any) -> float:
    """The position's share, by patching the S-inhibition heads from prompts that change one."""
    heads = [
        "h.{}.attn.heads.{}".format(*name.split(".")) for name in INDIRECT["S-inhibition"].split()
    ]
    rows, order = np.arange(len(given.tokens)), np.arange(given.tokens.shape[1])
    order[[1, 3]] = 3, 1  # the first two names
    changes = [{}] + [
        rjax.models.capture(model, tokens[:, order], layers=heads, **LAST_LOGITS)
        for tokens in (given.tokens, given.flipped)
    ]
    outputs = (
        rjax.models.patch(model, given.tokens, replace=each, **LAST_LOGITS) for each in changes
    )
    intact, position, name = (given.difference(output, rows).mean().item() for output in outputs)
    return (position - intact) / (position + name - 2 * intact)


def greater_than(model: Any, tokenizer: Any, count: int, seed: int) -> Any:
    """Y is how much likelier a later year is. The counterfactual starts in an earlier decade."""
    rng, digits = np.random.default_rng(seed), [f"{year:02}" for year in range(100)]
    whole = [n for n in range(1, 99) if tokenizer.tokenize(f" 17{digits[n]}")[1:] == [digits[n]]]
    years, nouns = rng.choice([n for n in whole if n >= 20], count), rng.choice(NOUNS, count)
    earlier = np.array([rng.choice([n for n in whole if n <= year - 10]) for year in years])
    texts = (
        [
            f"The {noun} lasted from the year 17{digits[n]} to the year 17"
            for noun, n in zip(nouns, each, strict=True)
        ]
        for each in (years, earlier)
    )
    ids = tokenizer.convert_tokens_to_ids(digits)

    def later(output: Any, rows: np.ndarray) -> Any:
        chances = output.logits[:, -1].softmax(1)[:, ids]
        return (
            chances * chances.new_tensor(np.where(np.arange(100) > years[rows, None], 1, -1))
        ).sum(1)

    return rjax.circuit(
        model,
        *(np.array(tokenizer(each)["input_ids"]) for each in texts),
        y=later,
        variables={
            "decade": (years // 10, earlier // 10),
            "last digit": (years % 10, earlier % 10),
        },
        routed=0,
        options=LAST_LOGITS,
        key=jax.random.key(seed),
    )


def _beside(found: Any, published: dict[str, str]) -> Results:
    parts = {short(edge.source) for edge in found.kept}
    heads = {name for name in parts if name[-1].isdigit()}
    return {
        "edges": len(found.kept),
        "faithfulness": found.faithfulness[len(found.kept)],
        "misfit": found.misfit,
        "found": {name: len(parts & set(each.split())) for name, each in published.items()},
        "others": len(heads - set(" ".join(published.values()).split())),
    }


def measure(config: Config, _: Path, progress: Progress) -> Results:
    from analysis import indirect_objects as ioi  # the stored results are read without PyTorch

    model, tokenizer = ioi.load(config.model)

    def one_seed(seed: int) -> Results:
        progress(f"Seed {seed}")
        given = ioi.prompts(tokenizer, config.pairs, seed)
        first, second = (
            indirect_objects(model, given, seed),
            greater_than(model, tokenizer, config.pairs, seed),
        )
        inhibition, movers = INDIRECT["S-inhibition"], INDIRECT["name mover"]
        by_class = {n: carried(between(first, INDIRECT[n])) for n in list(INDIRECT)[1:6]}
        return {
            "indirect": _beside(first, INDIRECT)
            | {"carried": by_class, "patched": _one_at_a_time(model, given)}
            | {"to_movers": carried(between(first, inhibition, movers, ".q"))},
            "greater": _beside(second, GREATER)
            | {"carried": {name: carried(between(second, each)) for name, each in GREATER.items()}},
        }

    return stacked(map(one_seed, config.seeds))


def claims(results: Results) -> list[Claim]:
    indirect, greater = results["indirect"], results["greater"]

    def recovered(task: str, found: Results, published: dict[str, str]) -> Claim:
        sizes = {name: len(each.split()) for name, each in published.items()}
        counts = "; ".join(
            f"{n} {spread(found['found'][n], 1)} of {size}" for n, size in sizes.items()
        )
        return question(
            f"GPT-2, {task}: do the kept edges have three quarters of the published parts?",
            f"{counts}; and {spread(found['others'], 1)} other heads. "
            f"{spread(found['edges'], 0)} edges, faithfulness {spread(found['faithfulness'])}, "
            f"misfit {spread(found['misfit'])}",
            sum(found["found"].values()) >= 0.75 * sum(sizes.values()),
        )

    share, everywhere = (
        indirect["to_movers"]["position"],
        indirect["carried"]["S-inhibition"]["position"],
    )
    decades = [each["decade"] for each in greater["carried"].values()]
    return [
        recovered("indirect objects", indirect, INDIRECT),
        claim(
            "GPT-2: S-inhibition heads tell the name movers mostly where the repeated name is, and "
            "less which it is (Wang et al., appendix A)",
            "0.70 and 0.30",
            f"{spread(share)} and {spread(indirect['to_movers']['name'])}",
            (share > 0.55) & (share < 0.85),
        ),
        question(
            "GPT-2: is the position's share of all their edges within 0.1 of that by "
            "counterfactuals that change one variable at a time?",
            f"{spread(everywhere)} against {spread(indirect['patched'])}",
            abs(everywhere - indirect["patched"]) < 0.1,
        ),
        recovered("greater-than", greater, GREATER),
        question(
            "GPT-2, greater-than: do the published heads and MLPs carry mostly the decade?",
            "; ".join(
                f"{n}: decade {spread(e['decade'])}, last digit {spread(e['last digit'])}"
                for n, e in greater["carried"].items()
            ),
            np.min(decades, 0) > 0.5,
        ),
    ]


def draw(figure: Figure, results: Results) -> None:
    titles = "Indirect objects", "Greater-than"
    both = panels(figure, 1, 2, height=3.2, width_ratios=(2, 1))
    figure.set_figwidth(10)
    for axes, title, found in zip(both, titles, results.values(), strict=True):
        parts = found["carried"]
        variables = next(iter(parts.values()))
        bars(
            axes,
            list(parts),
            {v: np.transpose([each[v] for each in parts.values()]) for v in variables},
        )
        axes.set(
            title=f"{title}: what each class passes on",
            ylabel="share of its edges' score",
            ylim=(-0.4, 1.7),  # with room for the legend
        )
        axes.legend(ncols=2, loc="upper center")


STUDY = Study(
    "gpt2_circuits", __doc__, Config(), Config(pairs=24, seeds=(0,)), measure, claims, draw
)

if __name__ == "__main__":
    STUDY.app()
