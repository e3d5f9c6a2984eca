"""Reading a user's series: its layout, its padding, and whether it holds symbols or amounts."""

from typing import Any, NamedTuple

import numpy as np

from rjax.inputs.arguments import as_array, namespace, require_all
from rjax.kernels.base import BaseKernel
from rjax.kernels.radial import RBF
from rjax.mechanics.integers import reading
from rjax.mechanics.windows import window_kernel
from rjax.numerics.backend import is_traced
from rjax.numerics.derivatives import is_float


class Series(NamedTuple):
    """Sequences laid end to end, as (steps, d). With an `alphabet`, the values index it."""

    values: Any
    lengths: np.ndarray
    alphabet: np.ndarray | None

    def starts(self, span: int) -> tuple[np.ndarray, np.ndarray]:
        """Where each run of `span` steps within one sequence begins, and in which sequence."""
        sequences = np.repeat(np.arange(len(self.lengths)), self.lengths)
        steps = np.arange(len(sequences))
        starts = steps[steps + span <= np.cumsum(self.lengths)[sequences]]
        if len(starts) < 4 * span:
            raise ValueError(
                f"the series has {len(starts)} windows of {span} steps, and needs {4 * span}"
            )
        return starts, sequences[starts]

    def windows(self, starts: np.ndarray, length: int) -> Any:
        return self.values[starts[:, None] + np.arange(length)].reshape(len(starts), -1)

    def default_kernel(self, length: int) -> BaseKernel:
        if self.alphabet is None:
            return RBF()
        return window_kernel(len(self.alphabet), length * self.values.shape[1])


def as_series(source: Any, mask: Any, categorical: bool | None, *, has_kernel: bool) -> Series:
    """Read `source` without its padding. A user's kernel gets integers as they are."""
    if categorical not in (None, True, False):
        raise ValueError(f"categorical must be True, False or None, not {categorical!r}")
    values, lengths, is_table = _joined("source", source, mask, spare=0)
    if mask is None and not is_traced(values):
        _refuse_padding(values, lengths)
    if _is_text(values) and categorical is False:
        raise ValueError("source is text, so categorical cannot be False")
    if categorical is None and (_is_text(values) or is_float(values)):
        categorical = _is_text(values)
    if categorical is None and has_kernel and not is_table:
        return Series(values, lengths, None)
    if categorical is not False and is_traced(values):
        raise ValueError(
            "source is traced, so its symbols are unknown; give a kernel, or categorical=False"
        )
    if categorical is None:
        advice = "pass categorical=True for symbols, or categorical=False for amounts"
        categorical = _are_symbols("source", values, is_table, advice)
    return _coded("source", values, lengths, is_table) if categorical else _amounts(values, lengths)


def as_states(states: Any, mask: Any, series: Series) -> Series:
    """Read the states that go with `series`. Integers are labels if the series is of symbols."""
    values, lengths, is_table = _joined("states", states, mask, spare=1)
    if not _is_text(values) and is_float(values):
        return Series(values, lengths, None)
    if is_traced(values):
        raise ValueError("states is traced, so its labels are unknown; pass it as floats")
    of_amounts = series.alphabet is None and (
        is_float(series.values)
        or (not is_traced(series.values) and reading(series.values) == "amounts")
    )
    advice = "pass states.astype(str) for labels, or states.astype(float) for amounts"
    if of_amounts and not _is_text(values) and not _are_symbols("states", values, is_table, advice):
        return _amounts(values, lengths)
    return _coded("states", values, lengths, is_table)


def _refuse_padding(values: np.ndarray, lengths: np.ndarray) -> None:
    """Refuse a batch in which one value comes only in uneven runs at the ends of sequences.

    As padding it would predict itself, and make a mode. But it may be an absorbing state.
    """
    if len(lengths) < 2 or np.ptp(lengths):
        return
    batch = values.reshape(len(lengths), lengths[0], -1)
    for end in (batch, batch[:, ::-1]):
        repeated = end[(end[:, :1] == end[:, 1:2]).all((1, 2)), 0]
        if not len(repeated):
            continue
        rows, counts = np.unique(repeated, axis=0, return_counts=True)
        real = (batch != rows[counts.argmax()]).any(2)
        kept = real.sum(1)
        stretches = real[:, 0] + (real[:, 1:] > real[:, :-1]).sum(1)
        partial = kept[(kept > 0) & (kept < lengths[0])]
        if stretches.max() == 1 and len(partial) >= len(kept) / 4 and len(set(kept) - {0}) > 1:
            raise ValueError(
                f"source has one value only at the ends of its sequences, on {(~real).sum():,} "
                "steps, which looks like padding: give mask, false there; or all true if it is data"
            )


def _are_symbols(name: str, values: np.ndarray, is_table: bool, advice: str) -> bool:
    found = reading(values)
    if found == "unclear" and not is_table:
        raise ValueError(
            f"{name} has {len(np.unique(values)):,} different integers among {values.size:,}, "
            f"which could be the ids of symbols or amounts such as counts: {advice}"
        )
    return found != "amounts"


def _amounts(values: Any, lengths: np.ndarray) -> Series:
    return Series(values if is_float(values) else values.astype(float), lengths, None)


def _coded(name: str, values: np.ndarray, lengths: np.ndarray, is_table: bool) -> Series:
    if is_table:
        raise ValueError(
            f"{name} is a table of symbols, which is ambiguous: pass list({name}) if each row is a "
            f"sequence, or {name}[None] if each row is a step; or floats, if they are amounts"
        )
    alphabet, codes = np.unique(values, return_inverse=True)
    return Series(codes.reshape(values.shape).astype(np.int32), lengths, alphabet)


def _joined(name: str, source: Any, mask: Any, spare: int) -> tuple[Any, np.ndarray, bool]:
    """Return the real steps, each sequence's number of them, and whether the layout is a guess."""
    if isinstance(source, list | tuple) and any(isinstance(s, str) and len(s) > 1 for s in source):
        raise ValueError(
            f"{name} is a list of strings, which is ambiguous: pass [list(s) for s in {name}] if "
            f"each is a sequence, or numpy.array({name}) if each is a symbol"
        )
    if is_traced(mask):
        raise ValueError("mask sets the number of windows, so it cannot be traced")
    several = isinstance(source, list | tuple) and bool(source) and np.ndim(source[0]) > 0
    arrays = [_as_array(name, part) for part in (source if several else [source])]
    if mask is None:
        parts = [_unpadded(array) for array in arrays]
    else:
        masks = list(mask) if several and np.iterable(mask) else [mask]
        if len(masks) != len(arrays):
            raise ValueError(f"mask must have a row for each of the {len(arrays)} in {name}")
        parts = [_masked(name, *pair, spare) for pair in zip(arrays, masks, strict=True)]
    steps, lengths = zip(*parts, strict=True)
    if len({(part.shape[1], _is_text(part)) for part in steps}) > 1:
        raise ValueError(f"the sequences of {name} differ in width or in kind")
    values = namespace(steps).concatenate(steps)
    if not len(values):
        raise ValueError(f"mask leaves no step of {name}; it is true at the steps that count")
    floats = not _is_text(values) and is_float(values)
    if floats:
        message = " has {value} at [step, column] {place}; if that is padding, give mask"
        require_all(abs(values) < np.inf, values, name + message)
    is_table = mask is None and not several and arrays[0].ndim == 2 and not floats
    return values, np.concatenate(lengths), is_table


def _as_array(name: str, source: Any) -> Any:
    source = list(source) if isinstance(source, str) else source
    is_text = not is_traced(source) and _is_text(np.asarray(source))
    array = np.asarray(source) if is_text else as_array(name, source)
    if not 1 <= array.ndim <= 3 or not array.size:
        raise ValueError(
            f"{name} must be a process, or a series of shape (steps,), (steps, d) or (sequences, "
            f"steps, d), or a list of series; not of shape {array.shape}"
        )
    return array


def _unpadded(array: Any) -> tuple[Any, np.ndarray]:
    array = array[None, :, None] if array.ndim == 1 else array.reshape(-1, *array.shape[-2:])
    return array.reshape(-1, array.shape[2]), np.full(len(array), array.shape[1])


def _masked(name: str, array: Any, mask: Any, spare: int) -> tuple[Any, np.ndarray]:
    """The mask says which axes are sequences and steps. `spare` steps may follow its last."""
    mask = as_array("mask", mask)
    fits = mask.ndim in (1, 2) and array.ndim - mask.ndim in (0, 1)
    fits = fits and array.shape[: mask.ndim - 1] == mask.shape[:-1]
    if not fits or not 0 <= array.shape[mask.ndim - 1] - mask.shape[-1] <= spare:
        raise ValueError(
            f"mask must have shape (steps,) or (sequences, steps), like the first axes of {name}, "
            f"{array.shape}; not {mask.shape}"
        )
    message = "mask{place} is {value}, but must be 1 or True for a step, and 0 or False for padding"
    require_all((mask == 0) | (mask == 1), mask, message)
    array = array[..., None] if array.ndim == mask.ndim else array
    return array[np.nonzero(mask)], np.count_nonzero(np.atleast_2d(mask), 1)


def _is_text(array: Any) -> bool:
    return array.dtype.kind in "US"
