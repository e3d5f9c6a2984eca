"""What the routings of GPT-2 show."""

import numpy as np
from matplotlib.figure import Figure

from analysis.claims import Claim, question, spread
from analysis.drawing import CONTROL, band, bars, panels
from analysis.study import Results

NAMES = {"logits": "the logits", "entropy": "the entropy", "token": "one token's logit"}
PARTS = {"stream": "residual stream", "added": "what the block adds"}
_MODELS = "trained", "random"


def claims(results: Results) -> list[Claim]:
    def over_blocks(part: str, name: str, field: str) -> list[np.ndarray]:
        return [results[model][part][name][field].mean(1) for model in _MODELS]

    rows = []
    for name, words in NAMES.items():
        (stream, random), (added, random_added) = (over_blocks(p, name, "decoder") for p in PARTS)
        alone = results["trained"]["embedding"][name]["decoder"]
        rows.append(
            question(
                f"GPT-2: do its layers hold {words} better than with random weights?",
                f"held-out correlation, mean of the blocks: stream {spread(stream)}, random "
                f"{spread(random)}; what is added {spread(added)}, random {spread(random_added)}; "
                f"the token alone {spread(alone)}",
                (stream > np.maximum(random, alone)) & (added > random_added),
            )
        )
    ours, random = np.swapaxes([over_blocks("stream", name, "coverage") for name in NAMES], 0, 1)
    pairs = zip(NAMES.values(), ours, random, strict=True)
    rows.append(
        question(
            "GPT-2: is more of what the output reads routed from the token, than with random "
            "weights?",
            "coverage for "
            + "; ".join(f"{n} {spread(a)}, random {spread(b)}" for n, a, b in pairs),
            (ours > random).all(0),
        )
    )
    block = results["ablated_blocks"][-1]
    for name, words in NAMES.items():
        lost, random = (results[model]["ablation"][name] for model in _MODELS)
        modes, control, moved = lost["modes"][:, -1], lost["whitened"][:, -1], lost["moved"][:, -1]
        rows.append(
            question(
                f"GPT-2: does ablating the modes of {words}, after block {block}, take over a "
                "tenth of the variance?",
                f"{spread(modes)}, moving {spread(moved[:, 0])} of H; whitened random directions "
                f"{spread(control)}, moving {spread(moved[:, 2], 3)}; the modes under random "
                f"weights {spread(random['modes'][:, -1])}",
                modes > np.maximum(0.1, control),
            )
        )
    return rows


def draw(figure: Figure, results: Results) -> None:
    grid = panels(figure, 3, 3, sharey="row")
    for column, (name, words) in enumerate(NAMES.items()):
        for axes, field in zip(grid[:2, column], ("decoder", "coverage"), strict=True):
            for color, (part, label) in zip(("C0", "C1"), PARTS.items(), strict=True):
                trained, random = (results[m][part][name][field] for m in _MODELS)
                band(axes, results["blocks"], trained, label, color=color)
                band(axes, results["blocks"], random, "random weights", color=color, **CONTROL)
            axes.set_xlabel("block")
        lost = results["trained"]["ablation"][name]
        series = {
            "decoder modes": lost["modes"],
            "whitened random directions": lost["whitened"],
            "modes, random weights": results["random"]["ablation"][name]["modes"],
        }
        places = [f"block {block}" for block in results["ablated_blocks"]]
        bars(grid[2, column], places, series)
        alone = results["trained"]["embedding"][name]["decoder"].mean()
        grid[0, column].axhline(alone, color="k", linestyle=":", label="the token alone")
        grid[0, column].set_title(f"Y is {words}")
    labels = "held-out decoder correlation", "coverage by the token's modes", "lost by ablation"
    for axes, label in zip(grid[:, 0], labels, strict=True):
        axes.set_ylabel(label)
    grid[0, 0].legend()
    grid[2, 0].legend()
