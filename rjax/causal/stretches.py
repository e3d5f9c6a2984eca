"""Named stretches of positions that mean the same in every sequence, whatever its length."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rjax.sites.inputs import Inputs
from rjax.sites.positions import At, Grid, Window

_MOST_NUMBERED = 32
_LOCAL = 0.5  # the most of the tokens that change, if changes are to be landmarks


class Stretches(NamedTuple):
    """`labels` have the number of a name for each of a grid's positions."""

    names: list[str]
    labels: np.ndarray

    @staticmethod
    def of(
        grid: Grid, changed: np.ndarray | None, at: Mapping[str, At] | None = None
    ) -> "Stretches":
        """Take the user's; or each position if they line up; or else the changes or the ends."""
        whole = grid.whole
        ranks, counts = np.arange(whole.real.shape[1])[None], whole.counts[:, None]
        if at is not None:
            flags = {str(name): _flags(grid, each) for name, each in at.items()} | {"others": True}
        elif (
            len(lengths := set(whole.counts.tolist()) - {0}) == 1 and max(lengths) <= _MOST_NUMBERED
        ):
            flags = {str(rank): ranks == rank for rank in ranks[0]}
        else:
            is_local = changed is not None and changed[whole.real].mean() <= _LOCAL
            flags = _around(changed) if changed is not None and is_local else _along(ranks, counts)
            flags = {name: each & (ranks < counts - 1) for name, each in flags.items()} | {
                "last": True
            }
        # The first name that holds is a row's, and a name that has no rows is left out.
        firsts = np.argmax([np.broadcast_to(each, whole.real.shape) for each in flags.values()], 0)
        used, labels = np.unique(firsts[whole.real], return_inverse=True)
        table = np.zeros((len(grid.mask), grid.size), np.int16)
        table[whole.real.nonzero()[0], whole.places[whole.real]] = labels
        return Stretches([list(flags)[number] for number in used], table)

    def at(self, window: Window) -> np.ndarray:
        """Return which stretch each row of a batch is in, one-hot."""
        labels = np.take_along_axis(self.labels[window.index], window.places, 1)
        return (labels[..., None] == np.arange(len(self.names))) * 1.0


def changed_tokens(grid: Grid, inputs: Inputs, against: Inputs) -> np.ndarray | None:
    """Return which of a grid's rows have another token in the counterfactual, if that is known."""
    if inputs.tokens is None or grid.mask.shape != inputs.tokens.shape:
        return None
    ours, theirs = inputs.summary(), against.summary()
    theirs = theirs if against.matches is None else np.take_along_axis(theirs, against.matches, 1)
    window = grid.whole.window(np.arange(len(ours)), trimmed=False)
    return np.take_along_axis(ours != theirs, window.columns, 1) & window.real


def _flags(grid: Grid, at: At) -> np.ndarray:
    chosen, flags = grid.at(at), np.zeros((len(grid.mask), grid.size), bool)
    flags[chosen.real.nonzero()[0], chosen.places[chosen.real]] = True
    return np.take_along_axis(flags, grid.whole.places, 1)


def _along(ranks: np.ndarray, counts: np.ndarray) -> dict[str, np.ndarray]:
    thirds = enumerate(("early", "middle", "late"), 1)
    flags = {"first": ranks == 0} | {name: 3 * ranks < n * (counts - 3) for n, name in thirds}
    return flags | {f"−{back}": ranks == counts - back for back in (3, 2)}


def _around(changed: np.ndarray) -> dict[str, np.ndarray]:
    follows = np.pad(changed, ((0, 0), (1, 0)))[:, :-1]
    so_far = (changed & ~follows).cumsum(1)  # runs of changed tokens
    flags, total = {"before": so_far == 0}, so_far[:, -1:]
    if total.max() > 1:
        flags |= {"first change": changed & (so_far == 1), "between": ~changed & (so_far < total)}
        flags |= {"other changes": changed & (so_far < total)}
    return flags | {
        "last change" if total.max() > 1 else "the change": changed,
        "next": follows,
        "later": so_far > 0,
    }
