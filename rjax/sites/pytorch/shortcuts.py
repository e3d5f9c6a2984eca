"""What a pass through a PyTorch model need not compute. Each is checked once, on a small example.

- The logits at positions where Y is not read.
- The layers before an edit.
- In a causal model, the positions before it.
- The swap of a layer that all of the computation passes through.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rjax.inputs.arguments import parameters_of
from rjax.sites.inputs import MASK, Arguments, Batch
from rjax.sites.names import OUTPUT, address_of
from rjax.sites.outputs import Readout
from rjax.sites.positions import at_columns
from rjax.sites.pytorch import hooks
from rjax.sites.pytorch.hooks import first_tensor, map_tensors
from rjax.sites.pytorch.outputs import main_tensor
from rjax.sites.pytorch.survey import Parts, are_close

_SHORTEST_PREFIX = 2
_AROUND = 1e-3  # the most of a change in the output that may go round a layer that carries all


class Host(Protocol):
    """What the shortcuts and the wiring need of the adapter."""

    model: nn.Module
    parts: Parts
    blocks: list[str]
    is_causal: bool
    shortcuts: "Shortcuts"

    def hooked(
        self, arguments: Arguments, layers: Sequence[str], replace: Mapping[str, Any], **more: Any
    ) -> dict[str, Any]: ...

    def output_array(self, output: Any, batch: Batch, readout: Readout) -> Tensor: ...


class Past(NamedTuple):
    """A batch, and the keys and values of each attention layer on it."""

    batch: Batch
    cache: Any


class Shortcuts:
    def __init__(self, host: Host, example: Batch) -> None:
        self._host, self._example = host, example._replace(columns=None)
        self._verdicts: dict[tuple[str, ...], bool] = {}
        is_renamed = "cache" in parameters_of(host.model.forward)  # in later Transformers
        self._cache_name = "cache" if is_renamed else "past_key_values"

    def worth_keeping(self, read: Sequence[str]) -> list[str]:
        """Return the modules whose outputs let a later pass skip them."""
        parts = self._host.parts
        names = dict.fromkeys([*self._host.blocks, *read] if read else ())
        return [n for n in names if parts.calls.get(n) == 1 and parts.targets[n].head is None]

    @contextlib.contextmanager
    def only_wanted_logits(self, batch: Batch, readout: Readout) -> Iterator[bool]:
        """Give the last layer only the positions where Y is read; yield whether that was done."""
        is_plain = readout.source == OUTPUT and readout.function is None
        if not is_plain or batch.y_columns is None or not self._holds(self._picks_logits):
            with self._contiguous():
                yield False
            return
        with self._at(batch.y_columns):
            yield True

    def skippable(
        self, edited: Sequence[str], kept: Mapping[str, Any], readout: Readout
    ) -> dict[nn.Module, Any]:
        """Return the outputs of the modules that finish before any edit is felt."""
        targets = self._host.parts.targets
        earlier = self._earlier(edited, list(kept))
        is_dear = not all(isinstance(targets[name].module, nn.Embedding) for name in earlier)
        if is_dear and self._holds(self._replays, readout.source, *earlier):
            return {targets[name].module: kept[name] for name in earlier}
        return {}

    def start_for(self, batch: Batch, readout: Readout, layer: str, start: int) -> int:
        """Return the position that a pass with this edit can start from, or 0.

        In half precision, a pass of another shape would round differently from the intact one.
        """
        like = hooks.first_parameter(self._host.model)
        if readout.function is None:
            start = 0 if batch.y_columns is None else min(start, int(batch.y_columns.min()))
        window = getattr(getattr(self._host.model, "config", None), "sliding_window", None)
        if (
            not self._host.is_causal
            or start < _SHORTEST_PREFIX
            or readout.source != OUTPUT
            or (like is not None and like.element_size() < 4)
            or (window and window <= batch.arguments.first.shape[1])
        ):
            return 0
        return start * self._holds(self._continues, layer)

    def past_of(self, batch: Batch) -> Past:
        with torch.no_grad(), self._at(np.zeros((len(batch.rows), 1), int)):
            output = self._host.hooked(batch.arguments, [OUTPUT], {}, use_cache=True)[OUTPUT]
        return Past(batch, output[self._cache_name])

    @torch.no_grad()
    def continued(
        self,
        past: Past,
        skipped: Mapping[nn.Module, Any],
        layer: str,
        state: Tensor,
        start: int,
        intact: Any,
        readout: Readout,
    ) -> Tensor:
        """Return Y with a layer's `state`, running only the positions from `start` on."""
        batch = past.batch
        if readout.function is not None:
            logits = self._from(past, skipped, layer, state, start).logits
            whole = type(intact)(logits=torch.cat([intact.logits[:, :start], logits], 1))
            return readout.rows(self._host.output_array(whole, batch, readout), batch)
        batch = batch._replace(y_columns=batch.y_columns - start)  # pyright: ignore[reportOptionalOperand]
        with self.only_wanted_logits(batch, readout) as picked:
            logits = self._from(past, skipped, layer, state, start).logits
        return readout.rows(logits, batch, picked=picked)

    def carries_all(self, layer: str) -> bool:
        kwargs = self._example.arguments.kwargs
        is_one_text = "input_ids" in kwargs and "decoder_input_ids" not in kwargs
        return is_one_text and layer in self._host.blocks and self._holds(self._carries, layer)

    def _holds(self, check: Callable[..., bool], *names: str) -> bool:
        key = check.__name__, *names
        if key not in self._verdicts:
            self._verdicts[key] = False
            # A model may fail in any way where a shortcut does not suit it.
            with contextlib.suppress(Exception), torch.no_grad():
                self._verdicts[key] = check(*names)
        return self._verdicts[key]

    def _output(self, replace: Mapping[str, Any] | None = None, source: str = OUTPUT) -> Any:
        return self._host.hooked(self._example.arguments, [source], replace or {})[source]

    @functools.cached_property
    def _intact(self) -> dict[str, Any]:
        return self._host.hooked(self._example.arguments, [OUTPUT, *self._host.blocks], {})

    def _values(self, layers: Sequence[str]) -> dict[str, Any]:
        if missing := [layer for layer in layers if layer not in self._intact]:
            self._intact.update(self._host.hooked(self._example.arguments, missing, {}))
        return {layer: self._intact[layer] for layer in layers}

    def _earlier(self, edited: Sequence[str], kept: Sequence[str]) -> list[str]:
        """A module that is edited is among them, since its hook still fires."""
        parts = self._host.parts
        names = [address_of(key).name or "" for key in edited]
        if any(parts.calls[name] > 1 for name in names):
            return []
        order = {name: place for place, name in enumerate(parts.targets)}
        first = min(order[name] for name in names)
        return [name for name in kept if order[name] <= first]

    def _at(self, columns: np.ndarray) -> contextlib.AbstractContextManager:
        head = self._host.model.get_output_embeddings()  # pyright: ignore[reportCallIssue]
        return head.register_forward_pre_hook(
            lambda _, args: (at_columns(args[0], columns), *args[1:])
        )

    def _contiguous(self) -> contextlib.AbstractContextManager:
        """On the slice of `logits_to_keep`, PyTorch would read all weights for each sequence."""
        head = self._host.is_causal and self._host.model.get_output_embeddings()  # pyright: ignore[reportCallIssue]
        if not isinstance(head, nn.Linear):
            return contextlib.nullcontext()
        return head.register_forward_pre_hook(lambda _, args: (args[0].contiguous(), *args[1:]))

    def _from(
        self, past: Past, skipped: Mapping[nn.Module, Any], layer: str, state: Tensor, start: int
    ) -> Any:
        cache, kwargs = type(past.cache)(), past.batch.arguments.kwargs
        for number, kept in enumerate(past.cache.layers):
            cache.update(kept.keys[..., :start, :], kept.values[..., :start, :], number)
        shape = kwargs["input_ids"].shape

        def later(array: Any) -> Any:
            return array[:, start:] if tuple(array.shape[:2]) == shape else array

        arguments = Arguments((), {n: a if n == MASK else later(a) for n, a in kwargs.items()})
        with hooks.replaying(
            {module: map_tensors(later, kept) for module, kept in skipped.items()}
        ):
            more = {self._cache_name: cache, "use_cache": True}
            return self._host.hooked(arguments, [OUTPUT], {layer: later(state)}, **more)[OUTPUT]

    def _picks_logits(self) -> bool:
        whole = main_tensor(self._intact[OUTPUT])
        columns = np.arange(len(whole))[:, None] % whole.shape[1]
        with self._at(columns):
            return are_close(main_tensor(self._output()), at_columns(whole, columns))

    def _replays(self, source: str, *earlier: str) -> bool:
        """They may do more than give a value, as when a later block reads their keys."""
        targets, values = self._host.parts.targets, self._values([source, *earlier])
        with hooks.replaying({targets[name].module: values[name] for name in earlier}):
            pairs = zip(_tensors(self._output(None, source)), _tensors(values[source]), strict=True)
        return all(torch.equal(*(each.nan_to_num() for each in pair)) for pair in pairs)

    def _continues(self, layer: str) -> bool:
        kept = self._values(self.worth_keeping([layer]))
        state, start = first_tensor(self._values([layer])[layer]).clone(), _SHORTEST_PREFIX
        state[:, start:] = state[:, start:].roll(1, 0) + state[:, start:].roll(1, 2)
        whole, intact = self._output({layer: state}), self._intact[OUTPUT]
        skipped = self.skippable([layer], kept, Readout())
        logits = self._from(self.past_of(self._example), skipped, layer, state, start).logits
        is_all = len(_tensors(whole)) == 1
        return is_all and are_close(torch.cat([intact.logits[:, :start], logits], 1), whole.logits)

    def _carries(self, layer: str) -> bool:
        """With the layer of other sequences, each must give the output of that other one."""
        values = self._values([OUTPUT, layer])
        donor = first_tensor(values[layer]).roll(1, 0)
        skipped = self.skippable([layer], self._values(self.worth_keeping([layer])), Readout())
        with hooks.replaying(skipped):
            pairs = zip(
                _tensors(self._output({layer: donor})), _tensors(values[OUTPUT]), strict=True
            )
        return all(
            (moved - intact.roll(1, 0)).norm() < _AROUND * (intact - intact.roll(1, 0)).norm()
            for moved, intact in pairs
        )


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
