"""What one run shows of a PyTorch model: its layers in order, their channels, heads and MLPs."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rjax.sites.architectures import ATTENTION, BLOCKS, HEAD_COUNTS, HEAD_WIDTHS, MLP_NAMES, Block
from rjax.sites.names import HEADS
from rjax.sites.pytorch.hooks import Target, first_tensor

_CHANNELS_FIRST = nn.modules.conv._ConvNd, nn.modules.batchnorm._NormBase, nn.GroupNorm
_CONTAINERS = nn.ModuleList, nn.ModuleDict


@dataclasses.dataclass
class Parts:
    """The named parts of a model.

    Attributes:
        targets, calls: What each name stands for, and how often it runs, in the order of finishing.
        refused: For each head or MLP that failed its check, why.
        channels_first: The modules whose features are on the axis after the sequences.
        saved_bytes: The size of all outputs, which is about what a backward pass keeps.
    """

    targets: dict[str, Target] = dataclasses.field(default_factory=dict)
    calls: dict[str, int] = dataclasses.field(default_factory=dict)
    refused: dict[str, str] = dataclasses.field(default_factory=dict)
    channels_first: set[nn.Module] = dataclasses.field(default_factory=set)
    saved_bytes: int = 0


class _Call(NamedTuple):
    """One call of a module within a block."""

    name: str
    module: nn.Module
    inputs: list[Tensor]
    output: Tensor


def surveyed(model: nn.Module, run: Callable[[], Any]) -> Parts:
    """Run the model once. Each block is checked as it finishes, so that only one is held."""
    names = {module: name for name, module in model.named_modules()}
    blocks = set(_blocks(names))
    within = {module for block in blocks for module in block.modules()}
    parts, counts, channels = Parts(), collections.Counter[nn.Module](), _Channels()
    pending: list[_Call] = []
    found: dict[str, Target] = {}

    def finished(module: nn.Module, args: tuple, kwargs: dict, output: Any) -> None:
        counts[module] += 1
        if not isinstance(state := first_tensor(output), Tensor):
            return
        parts.saved_bytes += state.nbytes
        if channels.are_first(module, tuple(state.shape)):
            parts.channels_first.add(module)
        if module in within and counts[module] == 1:
            inputs = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
            pending.append(_Call(names[module], module, inputs, state.clone()))
            if module in blocks:
                block = _Block(model, _inside(pending, module))
                found.update(block.targets)
                parts.refused |= block.refused
                del pending[-len(block.calls) : -1]

    with torch.no_grad(), contextlib.ExitStack() as stack:
        for module in names:
            stack.enter_context(module.register_forward_hook(finished, with_kwargs=True))
        run()
    for module in (module for module in counts if module is not model):
        extra = {n: target for n, target in found.items() if target.module is module}
        plain = {} if names[module] in found else {names[module]: Target(module)}
        heads = {n: target for n, target in extra.items() if target.head is not None}
        parts.targets |= heads | plain | extra
    parts.calls = {name: counts[target.module] for name, target in parts.targets.items()}
    return parts


def are_close(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors hold the same numbers, up to the rounding of their precision."""
    if first.numel() != second.numel() or not first.is_floating_point():
        return False
    tolerance = 1e-4 if min(first.element_size(), second.element_size()) >= 4 else 2e-2
    first, second = (
        t.float().flatten().to(first.device).nan_to_num(0, 0, 0) for t in (first, second)
    )
    return bool((first - second).norm() <= tolerance * second.norm())


def may_hold_the_stream(name: str) -> bool:
    """Return whether a module's name says that it gives only what it adds to the stream."""
    last = name.rpartition(".")[2]
    return last in MLP_NAMES or bool(ATTENTION.search(last))


class _Block:
    """The heads and the MLP of one block, each checked against what its modules gave.

    Attributes:
        calls: Of the modules within it as they finished, and its own last.
    """

    def __init__(self, model: nn.Module, calls: list[_Call]) -> None:
        self._model, self.calls, self._whole = model, calls, calls[-1]
        self._row = BLOCKS.get(type(self._whole.module).__name__, Block())
        self._norms = [call for call in calls if "norm" in type(call.module).__name__.lower()]
        self.targets: dict[str, Target] = {}
        self.refused: dict[str, str] = {}
        modules = set(_attentions(self._whole.module))
        attentions = [call for call in calls if call.module in modules]
        writes = [self._add_heads(attention) for attention in attentions]
        taken = {module for attention in modules for module in attention.modules()}
        self._add_mlp([call for call in calls[:-1] if call.module not in taken], writes)

    def _add_heads(self, attention: _Call) -> Tensor:
        """Name an attention's heads, and return what it adds to the stream."""
        inner = _inside(self.calls, attention.module)
        projection = self._at(self._row.projection) or _last_product(inner)
        count = self._row.heads or next(self._sizes(attention.module, HEAD_COUNTS), 0)
        if projection is None or not self._leads_to(projection.output, attention):
            fault, projection = (
                "its output is not that of a linear layer which takes all heads",
                None,
            )
        elif not count or (width := projection.inputs[0].shape[-1]) % count:
            fault = "the number of its heads is not known"
        else:
            widths = [*self._sizes(attention.module, HEAD_WIDTHS)] * (self._row.heads is None)
            fault = "they are not as wide as it says" * bool(
                widths and width // count not in widths
            )
        for head in range(count or 1):
            name = f"{attention.name}{HEADS}{head}"
            if fault or projection is None:
                self.refused[name] = (
                    f"{attention.name} does not show its heads: {fault}; if it has such a layer, "
                    "name it with rjax.models.describe_block"
                )
            else:
                self.targets[name] = Target(projection.module, head, count)
        self._write(attention, projection)
        return (projection or attention).output

    def _add_mlp(self, calls: list[_Call], writes: list[Tensor]) -> None:
        name = f"{self._whole.name}.mlp".lstrip(".")
        children = {getattr(self._whole.module, each, None) for each in MLP_NAMES}
        named = self._at(self._row.mlp) or next((c for c in calls if c.module in children), None)
        write = _last_product(calls)
        if named is not None:
            write = self._write(named, _last_product(_inside(calls, named.module)))
        if write is None or (named is not None and named.name == name):
            return
        if self._adds_up([*writes, write.output]):
            self.targets[name] = Target(write.module)
        elif not hasattr(self._whole.module, "mlp"):
            self.refused[name] = (
                f"{name} is not offered: the outputs of {write.name} and of the attention do not "
                "add up to the block's change of the stream; name its MLP with "
                "rjax.models.describe_block"
            )

    def _write(self, part: _Call, product: _Call | None) -> _Call:
        """Return the call that gives what a part adds; its name means that, not the stream."""
        if product is None or are_close(product.output, part.output):
            return part
        if not any(are_close(total, part.output) for total in _sums(part.inputs, [product.output])):
            return part
        if may_hold_the_stream(part.name):
            self.targets[part.name] = Target(product.module)
        return product

    def _leads_to(self, write: Tensor, part: _Call) -> bool:
        """Return whether a part gives this, perhaps with the stream added, perhaps normalised."""
        totals = [write, *_sums(part.inputs, [write])]
        return any(are_close(total, part.output) for total in self._normalised(totals))

    def _adds_up(self, writes: Sequence[Tensor]) -> bool:
        streams = self._whole.inputs[:1]
        for write in writes:
            streams = _sums(self._normalised(streams), self._normalised([write]))
        return any(are_close(total, self._whole.output) for total in self._normalised(streams))

    def _normalised(self, values: list[Tensor]) -> list[Tensor]:
        """Return these values, and what the block's normalisations made of any of them."""
        met = (
            n for n in self._norms if n.inputs and any(are_close(n.inputs[0], v) for v in values)
        )
        return [*values, *(norm.output for norm in met)]

    def _at(self, path: str | None) -> _Call | None:
        module = path and self._whole.module.get_submodule(path)
        return next((call for call in self.calls if call.module is module), None)

    def _sizes(self, attention: nn.Module, fields: Sequence[str]) -> Iterator[int]:
        holders = [*attention.modules(), getattr(attention, "config", None)]
        holders += [getattr(self._model, "config", None)] * (fields is HEAD_COUNTS)
        sizes = (getattr(holder, field, None) for holder in holders for field in fields)
        return (size for size in sizes if isinstance(size, int))


class _Channels:
    """Tells where an output's features are, from the latest layers whose kind says so."""

    def __init__(self) -> None:
        self._known: list[tuple[bool, int, tuple[int, ...]]] = []

    def are_first(self, module: nn.Module, shape: tuple[int, ...]) -> bool:
        if len(shape) < 3:
            return False
        first, last = (shape[1], shape[2:]), (shape[-1], shape[1:-1])
        if (is_first := isinstance(module, _CHANNELS_FIRST)) or _is_product(module):
            width, positions = first if is_first else last
            self._known.append((is_first, width, positions))
            return is_first
        for was_first, width, positions in reversed(self._known):
            scores = [(w == width) + 2 * (p == positions) for w, p in (first, last)]
            if any(scores):
                return was_first if scores[0] == scores[1] else scores[0] > scores[1]
        return len(shape) > 3 and any(was_first for was_first, *_ in self._known)


def _blocks(names: dict[nn.Module, str]) -> Iterator[nn.Module]:
    inner = {
        module
        for attention in names
        if ATTENTION.search(type(attention).__name__)
        for module in attention.modules()
    }
    for module in names:
        if module not in inner and not isinstance(module, _CONTAINERS) and _attentions(module):
            yield module


def _attentions(block: nn.Module) -> list[nn.Module]:
    """Return the attention modules among a module's children, or in lists that it holds."""
    if path := BLOCKS.get(type(block).__name__, Block()).attention:
        return [block.get_submodule(path)]
    found = []
    for child in block.children():
        is_attention = ATTENTION.search(type(child).__name__)
        found += (
            _attentions(child) if isinstance(child, _CONTAINERS) else [child] * bool(is_attention)
        )
    return found


def _inside(calls: Sequence[_Call], module: nn.Module) -> list[_Call]:
    members = set(module.modules())
    return [call for call in calls if call.module in members]


def _is_product(module: nn.Module) -> bool:
    return getattr(getattr(module, "weight", None), "ndim", 0) == 2


def _last_product(calls: Sequence[_Call]) -> _Call | None:
    return next(
        (call for call in reversed(calls) if _is_product(call.module) and call.inputs), None
    )


def _sums(streams: Sequence[Tensor], writes: Sequence[Tensor]) -> list[Tensor]:
    return [
        stream.flatten().to(write.device) + write.flatten()
        for stream in streams
        for write in writes
        if stream.numel() == write.numel() and stream.is_floating_point()
    ]
