"""The wiring of a PyTorch transformer, by the table of families. Its own modules do the work."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from rjax.numerics.devices import as_floats, beside
from rjax.sites.architectures import FAMILIES, Family, no_circuit
from rjax.sites.inputs import Arguments, Batch
from rjax.sites.names import OUTPUT
from rjax.sites.outputs import Readout
from rjax.sites.pytorch import hooks
from rjax.sites.pytorch.shortcuts import Host
from rjax.sites.wiring import (
    Attention,
    Linear,
    Norm,
    Stage,
    Wiring,
    by_head,
    side_by_side,
    stages_of,
)

_GROUPS = "num_key_value_groups"


class _Block(NamedTuple):
    """`out` takes all the heads. `output` is like what the block returns."""

    module: nn.Module
    family: Family
    out: nn.Module
    output: Any


class _Reached(Exception):
    """Ends a call early, with the value that was wanted."""


@torch.no_grad()
def wiring_of(host: Host, example: Batch) -> Wiring:
    if not host.blocks:
        raise no_circuit(host.model, "it has no numbered blocks")
    outputs, blocks, stages = host.hooked(example.arguments, host.blocks, {}), [], []
    for name in host.blocks:
        module, targets = host.model.get_submodule(name), host.parts.targets
        paths = dict(module.named_modules()).keys()
        family = next((each for each in FAMILIES.values() if paths >= set(each.paths)), None)
        heads = [n for n, t in targets.items() if t.head is not None and n.startswith(f"{name}.")]
        if family is None or len({targets[head].module for head in heads}) != 1:
            raise no_circuit(host.model, f"its {type(module).__name__} is not in the table")
        blocks.append(_Block(module, family, targets[heads[0]].module, outputs[name]))
        stages.append(_stages(host.model, blocks[-1], heads, f"{name}.mlp"))
    return Wiring(stages_of(stages), host.is_causal, functools.partial(_Parts, host, blocks))


def _stages(
    model: nn.Module, block: _Block, heads: Sequence[str], mlp: str
) -> tuple[Attention, Stage]:
    family, part, out = block.family, block.module.get_submodule, _linear(model, block.out)

    def norm(path: str) -> Norm | None:
        if not path:
            return None
        floats = {name: as_floats(each) for name, each in part(path).named_parameters()}
        call = functools.partial(torch.func.functional_call, part(path), floats)
        return Norm.of(lambda rows: call(beside(rows, as_floats(out.bias))), len(out.bias))

    reads = [_linear(model, part(path)) for path in family.reads]
    if len(reads) == 1:
        groups = len(heads) if family.interleaved else 1
        thirds = (
            each.unflatten(0, (groups, 3, -1)).transpose(0, 1).flatten(1, 2) for each in reads[0]
        )
        reads = list(map(Linear, *thirds))
    is_parallel = getattr(block.module, "use_parallel_residual", False)
    found = Attention.of(heads, norm(family.norm), reads, out), Stage([mlp], [mlp], 0, is_parallel)
    return tuple(  # pyright: ignore[reportReturnType]
        dataclasses.replace(stage, write_norm=norm(write), stream_norm=norm(stream))
        for stage, write, stream in zip(found, family.write_norms, family.stream_norms, strict=True)
    )


def _linear(model: nn.Module, module: Any) -> Linear:
    is_transposed = type(module).__name__ == "Conv1D"
    if not (is_transposed or type(module) is nn.Linear) or module.weight.is_meta:
        raise no_circuit(model, "its attention's weights are quantised, offloaded or in an adapter")
    weights = module.weight.detach().T if is_transposed else module.weight.detach()
    return Linear(weights, 0 * weights[:, 0] if module.bias is None else module.bias.detach())


class _Parts:
    """Each block is called with the mask and the positions that the model gives it."""

    def __init__(
        self, host: Host, blocks: Sequence[_Block], batch: Batch, readout: Readout
    ) -> None:
        self._host, self._blocks, self._batch, self._readout = host, blocks, batch, readout
        self._arguments: list[Arguments] = []

        def noted(block: _Block, *args: Any, **kwargs: Any) -> Any:
            self._arguments.append(given := Arguments(args, kwargs))
            if len(self._arguments) == len(blocks):
                raise _Reached(hooks.first_tensor(self._arguments[0].first))
            return hooks.with_first_tensor(block.output, given.first)

        stand_ins = {block.module: functools.partial(noted, block) for block in blocks}
        with torch.no_grad(), hooks.standing_in(stand_ins):
            self._like = _until_reached(lambda: host.hooked(batch.arguments, [], {}))
        self.embedded = as_floats(self._like)

    def outputs(self, stage: int, read: Tensor) -> Tensor:
        number, is_mlp = divmod(stage - 1, 2)
        block = self._blocks[number]
        with torch.set_grad_enabled(read.requires_grad):
            found = self._mlp(block, read[0]) if is_mlp else self._heads(number, read)
            return beside(by_head(found, 1 if is_mlp else len(read) // 3), read)

    def y(self, stream: Tensor) -> Tensor:
        host, batch, readout = self._host, self._batch, self._readout
        with torch.set_grad_enabled(stream.requires_grad):
            last = beside(stream, self._like)
            stand_ins = {
                block.module: lambda *_, like=block.output, **__: hooks.with_first_tensor(
                    like, last
                )
                for block in self._blocks
            }
            # The shortcut checks itself by running the model, so it comes first.
            with (
                host.shortcuts.only_wanted_logits(batch, readout) as picked,
                hooks.standing_in(stand_ins),
            ):
                output = host.hooked(batch.arguments, [OUTPUT], {})[OUTPUT]
            return readout.rows(host.output_array(output, batch, readout), batch, picked=picked)

    def _mlp(self, block: _Block, stream: Tensor) -> Tensor:
        for path in block.family.mlp:
            part = block.module.get_submodule(path)
            stream = hooks.first_tensor(hooks.call(part, Arguments((stream,), {})))
        return stream

    def _heads(self, number: int, read: Tensor) -> Tensor:
        """Run a block until its heads meet, with these queries, keys and values."""
        block, read = self._blocks[number], beside(read, self._blocks[number].out.weight)
        made = read.chunk(3)
        if len(block.family.reads) == 1:
            made = [torch.cat(made, -1) if block.family.interleaved else read]

        def reached(heads: Tensor) -> None:
            raise _Reached(heads)

        stand_ins: dict[nn.Module, Callable[..., Any]] = {
            block.module.get_submodule(path): lambda _, each=each: side_by_side(each)
            for path, each in zip(block.family.reads, made, strict=True)
        }
        with contextlib.ExitStack() as stack:
            stack.enter_context(hooks.standing_in(stand_ins | {block.out: reached}))
            for module in (each for each in block.module.modules() if _GROUPS in vars(each)):
                stack.enter_context(mock.patch.object(module, _GROUPS, 1))  # each has its own copy
            return _until_reached(lambda: hooks.call(block.module, self._arguments[number]))


def _until_reached(run: Callable[[], Any]) -> Tensor:
    try:
        run()
    except _Reached as reached:
        return reached.args[0]
    raise RuntimeError("a module was not called")
