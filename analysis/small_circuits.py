"""Which edges of a Flax transformer carry Mess3's belief, and which each frequency of a sum."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import rjax
from analysis import circuits, networks
from analysis.claims import Claim, question, spread
from analysis.drawing import bars, panels
from analysis.networks import NetworkConfig
from analysis.study import Progress, Results, Study, stacked
from train import hmm, modular_addition

# Groups of edges, by how their source's and their target's names end or what they hold.
ROUTES = {
    "input → values": ("input", ".v"),
    "input → queries, keys": ("input", (".q", ".k")),
    "input → MLPs, output": ("input", ("mlp", "output")),
    "heads → any": ("heads", ""),
    "MLPs → any": ("mlp", ""),
}


@dataclasses.dataclass(frozen=True)
class Config(NetworkConfig):
    """The adder is that of `train.modular_addition --small`, with several heads."""

    steps: int = 2000
    p: int = 31
    adder_heads: int = 4
    adder_steps: int = 4000


QUICK = Config(**networks.QUICK_FIELDS, p=11, adder_heads=2, adder_steps=100)


def _by_route(found: Any) -> Results:
    """For each group of edges, its score and each variable's part of that."""
    table = {}
    for name, (source, target) in ROUTES.items():
        edges = [
            e for e in found.edges if source in e.source and e.target.endswith(target) and e.score
        ]
        parts = {v: sum(e.score * e.carries[v] for e in edges) for v in found.edges.variables}
        table[name] = {"score": sum(edge.score for edge in edges)} | parts
    return table


def _summary(found: Any) -> Results:
    return {
        "kept": len(found.kept),
        "all": len(found.edges),
        "routes": _by_route(found),
        "alike": len(found.alike),
    }


def _beliefs(config: Config, process: Any, model: Any, seed: int) -> Results:
    """Both variables have a value at each position. The counterfactual is another sequence."""
    tokens = np.asarray(config.sample(process, seed))
    values = {
        "belief": np.asarray(jax.vmap(process.beliefs)(tokens)),
        "token": np.insert(tokens, 0, 0, 1),
    }
    variables = {name: (each, np.roll(each, 1, 0)) for name, each in values.items()}
    options: dict[str, Any] = {
        "y_at": "last",
        "metric": "logits",
        "routed": 0,
        "key": jax.random.key(seed),
    }
    return _summary(
        rjax.circuit(model, tokens, np.roll(tokens, 1, 0), variables=variables, **options)
    )


def _sums(task: rjax.ModularAddition, model: Any, seed: int) -> Results:
    others, (a, b) = np.random.default_rng(seed).permutation(task.p**2), task.pairs.T

    def found(values: dict[str, np.ndarray]) -> Any:
        variables = {name: (each, each[others]) for name, each in values.items()}
        options: dict[str, Any] = {
            "y_at": "last",
            "metric": "logits",
            "routed": 0,
            "key": jax.random.key(seed),
        }
        return rjax.circuit(model, task.pairs, task.pairs[others], variables=variables, **options)

    keys = 1 + np.flatnonzero(circuits.spectrum(task, model)["is_key"])
    angles = {str(k): 2 * np.pi * k * np.c_[a, b, a + b] / task.p for k in keys}
    waves = found({name: np.c_[np.cos(each), np.sin(each)] for name, each in angles.items()})
    to_mlp = [e for e in waves.edges if "heads" in e.source and e.target.endswith("mlp")]
    to_output = waves.edges["blocks.0.mlp", "output"]
    return _summary(found({"a": a, "b": b, "a + b": task.sums})) | {
        "accuracy": np.mean(
            np.argmax(model(task.pairs)[:, -1], 1)[task.test_rows] == task.sums[task.test_rows]
        ),
        "frequencies": len(keys),
        "by_frequencies": 1 - to_output.rest,
        "top_of_a_head": np.average(
            [max(e.carries.values()) for e in to_mlp], weights=[abs(e.score) for e in to_mlp]
        ),
        "top_of_the_mlp": max(to_output.carries.values()),
    }


def measure(config: Config, folder: Path, progress: Progress) -> Results:
    process, run = config.train(hmm, folder / "circuit_mess3", progress, "mess3")
    sizes = {"p": config.p, "heads": config.adder_heads, "steps": config.adder_steps}
    recipe = dataclasses.replace(
        modular_addition.SMALL, seeds=config.seeds, until_loss=1e-2, **sizes
    )
    adders = modular_addition.run(recipe, folder / "circuit_adder", progress=progress)
    return stacked(
        {
            "mess3": _beliefs(config, process, run.at(seed=seed), seed),
            "untrained": _beliefs(config, process, run.at(0, seed=seed), seed),
            "sums": _sums(recipe.task(), adders.at(seed=seed), seed),
        }
        for seed in config.seeds
    )


def claims(results: Results) -> list[Claim]:
    mess3, untrained, sums = results["mess3"], results["untrained"], results["sums"]

    def share(found: Results, route: str, variable: str) -> np.ndarray:
        return found["routes"][route][variable] / found["routes"][route]["score"]

    def size(found: Results) -> str:
        return f"{spread(found['kept'], 0)} of {found['all'][0]} edges are kept"

    heads, mlps = (share(mess3, route, "belief") for route in ("heads → any", "MLPs → any"))
    before, after = (share(sums, route, "a + b") for route in ("heads → any", "MLPs → any"))
    return [
        question(
            "Mess3: do the edges from heads and MLPs carry the belief, more than the last token?",
            f"the belief's share is {spread(heads)} from heads and {spread(mlps)} from MLPs; "
            f"untrained {spread(share(untrained, 'heads → any', 'belief'))} and "
            f"{spread(share(untrained, 'MLPs → any', 'belief'))}. {size(mess3)}",
            np.minimum(heads, mlps) > 0.5,
        ),
        question(
            "Modular addition: is the sum first made by the MLP?",
            f"the share of a + b is {spread(before)} from heads and {spread(after)} from the MLP. "
            f"{size(sums)}; test accuracy {spread(sums['accuracy'])}",
            (before < 0.1) & (after > 0.8),
        ),
        question(
            "Modular addition: do the key frequencies have 0.8 of the MLP's edge to the output?",
            f"{spread(sums['by_frequencies'])}, by {spread(sums['frequencies'], 1)} of them; the "
            f"largest has {spread(sums['top_of_the_mlp'])}",
            sums["by_frequencies"] > 0.8,
        ),
        question(
            "Modular addition: does each head's edge to the MLP carry one frequency?",
            f"its largest has {spread(sums['top_of_a_head'])} of the score",
            sums["top_of_a_head"] > 0.8,
        ),
    ]


def draw(figure: Figure, results: Results) -> None:
    both = panels(figure, 1, 2, height=3.4)
    figure.set_figwidth(11)
    for axes, title, name in zip(
        both, ("Mess3", "Modular addition"), ("mess3", "sums"), strict=True
    ):
        routes = results[name]["routes"]
        series = {
            v: np.transpose([each[v] for each in routes.values()]) for v in routes["heads → any"]
        }
        bars(axes, [route.replace(" → ", " →\n") for route in routes], series)
        axes.set(
            title=f"{title}: the edges' score, and each variable's part",
            ylabel="share of the change in Y",
        )
        axes.legend()


STUDY = Study("small_circuits", __doc__, Config(), QUICK, measure, claims, draw)

if __name__ == "__main__":
    STUDY.app()
