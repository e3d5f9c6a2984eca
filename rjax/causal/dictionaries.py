"""A layer as the features of a dictionary, such as a sparse autoencoder, and an error."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rjax.numerics.devices import (
    Tensor,
    as_floats,
    beside,
    detached,
    kept_where,
    library_of,
    pullback,
    to_host,
)
from rjax.sites.model import Model
from rjax.sites.names import matches_of

NEURONS = "neurons"
_ROWS = 256  # that are encoded at once


class Dictionary(NamedTuple):
    """h = decode(encode(h)) + the error. With neither function, the features are h's own."""

    encode: Callable[[Tensor], Tensor] | None = None
    decode: Callable[[Tensor], Tensor] | None = None

    def names(self, site: str, count: int) -> list[str]:
        """Return the names of `count` terms."""
        if self.encode is None:
            return [f"{site}.{NEURONS}.{number}" for number in range(count)]
        return [*(f"{site}.features.{number}" for number in range(count - 1)), f"{site}.error"]

    def terms(self, old: Tensor, new: Tensor, gradient: Tensor, real: np.ndarray) -> Tensor:
        """Return each sequence's g·Δ, by feature and then for the error."""
        xp = library_of(old)
        if self.decode is None:
            return xp.sum(gradient * (new - old), axis=1)

        def of_part(part: tuple[slice, slice]) -> Tensor:
            start, end, flat = (
                each[part].reshape(-1, each.shape[-1]) for each in (old, new, gradient)
            )
            first, second = self._features(start), self._features(end)
            error = end - start - (self._rebuilt(second, end) - self._rebuilt(first, start))
            pulled = pullback(self.decode, (first + second) / 2)[1](flat)  # pyright: ignore[reportArgumentType]
            found = [
                beside(pulled * (second - first), flat),
                xp.sum(flat * error, axis=1, keepdims=True),
            ]
            return xp.sum(
                kept_where(real[part], xp.concat(found, axis=1).reshape(*real[part].shape, -1)),
                axis=1,
            )

        step, starts = max(1, _ROWS // real.shape[1]), range(0, real.shape[1], _ROWS)
        return xp.concat(
            [
                sum(of_part((slice(i, i + step), slice(j, j + _ROWS))) for j in starts)
                for i in range(0, len(real), step)
            ]
        )

    def swapped(self, old: Tensor, new: Tensor, number: int) -> Tensor:
        """Return the old rows, with one feature or the error taken from the new."""
        xp, shape = library_of(old), old.shape

        def of_rows(old: Tensor, new: Tensor) -> Tensor:
            first, second = self._features(old), self._features(new)
            if number == first.shape[1]:
                return new - self._rebuilt(second, new) + self._rebuilt(first, old)
            mixed = library_of(first).where(
                beside(np.arange(first.shape[1]) == number, first), second, first
            )
            return old - self._rebuilt(first, old) + self._rebuilt(mixed, old)

        old, new = (each.reshape(-1, shape[-1]) for each in (old, new))
        starts = range(0, len(old), _ROWS)
        return xp.concat([of_rows(old[i : i + _ROWS], new[i : i + _ROWS]) for i in starts]).reshape(
            shape
        )

    def _features(self, rows: Tensor) -> Tensor:
        found = rows if self.encode is None else self.encode(rows)
        if len(getattr(found, "shape", ())) != 2 or len(found) != len(rows):
            gave = getattr(found, "shape", type(found).__name__)
            raise ValueError(
                f"encode must give one row of features for each of {len(rows)}, not {gave}"
            )
        xp, found = library_of(found), as_floats(detached(found))
        if not to_host(xp.isfinite(xp.sum(found))):
            raise ValueError("encode gave NaN or infinity")
        return found

    def _rebuilt(self, features: Tensor, like: Tensor) -> Tensor:
        found = features if self.decode is None else self.decode(features)
        if (shape := tuple(getattr(found, "shape", ()))) != tuple(like.shape):
            raise ValueError(
                f"decode must give rows like the layer's, {tuple(like.shape)}, not {shape}"
            )
        return beside(detached(found), like)


def dictionaries_for(given: Any, model: Model) -> dict[str, Dictionary]:
    """Return the dictionary of each site that was asked for and has one."""
    sites = {name: site.layer for name, site in model.sites.items() if name not in model.heads}
    layers, found = list(dict.fromkeys(sites.values())), {}
    if isinstance(given, tuple | list) and len(layers) > 1:
        raise ValueError(
            f"one dictionary fits one layer, and there are {len(layers)}; name it in layers=, or "
            "give a dict with one for each"
        )
    by_layer = (
        given
        if isinstance(given, Mapping)
        else dict.fromkeys(layers if given is not None else (), given)
    )
    for pattern, each in by_layer.items():
        is_pair = isinstance(each, tuple | list) and len(each) == 2 and all(map(callable, each))
        if not is_pair and not (isinstance(each, str) and each == NEURONS):
            raise ValueError(
                f"dictionary must be (encode, decode) or {NEURONS!r}, not {each!r:.60}"
            )
        if not (matches := matches_of(pattern, layers)):
            raise ValueError(
                f"dictionary names {pattern!r}, but the layers are {', '.join(layers)}"
            )
        dictionary = Dictionary(*each) if isinstance(each, tuple | list) else Dictionary()
        found |= {name: dictionary for name, layer in sites.items() if layer in matches}
    return found
