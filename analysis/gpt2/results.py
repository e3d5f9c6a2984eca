"""What the routings of GPT-2 show."""

from matplotlib.figure import Figure

from analysis.claims import Claim, question, spread
from analysis.drawing import CONTROL, band, bars, panels
from analysis.study import Results

NAMES = {"logits": "the logits", "entropy": "the entropy", "token": "one token's logit"}
PARTS = {"stream": "residual stream", "added": "what the block adds"}


def claims(results: Results) -> list[Claim]:
    rows = []
    for name, words in NAMES.items():
        trained, random = (results[model]["stream"][name] for model in ("trained", "random"))
        ours, control = (found["decoder"].mean(1) for found in (trained, random))
        rows.append(
            question(
                f"Does GPT-2's residual stream hold {words} better than a random model's does?",
                f"held-out correlation {spread(ours)}, random {spread(control)}; mean of blocks",
                ours > control,
            )
        )
    return rows


def draw(figure: Figure, results: Results) -> None:
    grid = panels(figure, 3, 3, sharey="row")
    for column, (name, words) in enumerate(NAMES.items()):
        for axes, field in zip(grid[:2, column], ("decoder", "coverage"), strict=True):
            for color, (part, label) in zip(("C0", "C1"), PARTS.items(), strict=True):
                trained, random = (results[m][part][name][field] for m in ("trained", "random"))
                band(axes, results["blocks"], trained, label, color=color)
                band(axes, results["blocks"], random, "random weights", color=color, **CONTROL)
            axes.set_xlabel("block")
        lost = results["trained"]["ablation"][name]
        kinds = {"modes": "decoder modes", "whitened": "random, whitened", "isotropic": "random"}
        places = [f"block {block}" for block in results["ablated_blocks"]]
        bars(grid[2, column], places, {label: lost[kind] for kind, label in kinds.items()})
        grid[0, column].set_title(f"Y is {words}")
    labels = "held-out decoder correlation", "share spanned by token modes", "lost by ablation"
    for axes, label in zip(grid[:, 0], labels, strict=True):
        axes.set_ylabel(label)
    grid[0, 0].legend()
    grid[2, 0].legend()
