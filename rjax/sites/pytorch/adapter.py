"""The adapter for a PyTorch model. It runs by hooks, on its devices and in its precision."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rjax.numerics.devices import beside, share_gpu, to_host
from rjax.sites.adapter import Edit, Layout, ModuleAdapter, Survey
from rjax.sites.axes import EXAMPLES, Axes, axes_between, shape_of
from rjax.sites.inputs import MASK, Arguments, Batch, Inputs, first_of
from rjax.sites.names import (
    HEADS,
    OUTPUT,
    address_of,
    blocks_among,
    require_offered,
    shown,
    spelled_out,
)
from rjax.sites.outputs import Output, Readout
from rjax.sites.pytorch import hooks, outputs
from rjax.sites.pytorch.hooks import Target, first_tensor, map_tensors
from rjax.sites.pytorch.shortcuts import Past, Shortcuts
from rjax.sites.pytorch.survey import Parts, are_close, may_hold_the_stream, surveyed
from rjax.sites.pytorch.wiring import wiring_of
from rjax.sites.wiring import Wiring

_TEXT = {"input_ids", MASK, "token_type_ids", "position_ids", "labels"}
_TEXT |= {"decoder_input_ids", "decoder_attention_mask"}
_WRAPPERS = nn.DataParallel, nn.parallel.DistributedDataParallel
_COMPILED = "_orig_mod"
_UNLIKE = 0.25  # of a layer's spread: far more than rounding, even where it flips an expert


class TorchAdapter(ModuleAdapter):
    """A compiled or data-parallel model is run as the plain one that it wraps."""

    shortcuts: Shortcuts

    def __init__(self, model: nn.Module, options: Mapping[str, Any], eval_mode: bool) -> None:
        while isinstance(model, _WRAPPERS) or _COMPILED in model._modules:
            model = getattr(model, _COMPILED if _COMPILED in model._modules else "module")
        if isinstance(model, torch.jit.ScriptModule):
            raise ValueError(
                "a TorchScript model takes no hooks; pass the module that it was made of"
            )
        self.model, self._options, self._eval_mode = model, dict(options), eval_mode
        self._config: Any = getattr(model, "config", None)
        self._is_transformers = hasattr(model, "main_input_name")
        self._has_decoder = bool(getattr(self._config, "is_encoder_decoder", False))
        generates = getattr(model, "can_generate", lambda: False)()
        self.is_causal = self._is_transformers and generates and not self._has_decoder
        self.size = sum(parameter.numel() for parameter in model.parameters())
        self.parts, self.blocks = Parts(), []
        if any(parameter.is_cuda for parameter in model.parameters()):
            share_gpu()

    def call(self, arguments: Arguments, *, eval_mode: bool | None = None, **more: Any) -> Any:
        given = Arguments(arguments.args, arguments.kwargs | self._options | more)
        return hooks.call(self.model, given, self._eval_mode if eval_mode is None else eval_mode)

    def hooked(
        self, arguments: Arguments, layers: Sequence[str], replace: Mapping[str, Any], **more: Any
    ) -> dict[str, Any]:
        """Run with hooks on layers that the survey has found."""
        run = functools.partial(self.call, arguments, **more)
        return hooks.hooked_call(run, self.parts.targets, self.parts.calls, layers, replace)

    def capture(
        self, arguments: Arguments, layers: Sequence[str] | None, replace: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Run once if every name is a module's own, and survey the model first if not."""
        found = self._resolved(arguments, layers, replace)
        return hooks.hooked_call(lambda: self.call(arguments), *found)

    @contextlib.contextmanager
    def edited(self, edits: Mapping[str, Edit], example: Any) -> Iterator[nn.Module]:
        example = getattr(self.model, "dummy_inputs", None) if example is None else example
        arguments = None if example is None else self.completed(Inputs.of(example, None)).arguments
        replace = {name: lambda v, f=edit: f(first_tensor(v)) for name, edit in edits.items()}

        def count_calls_anew(*_: Any) -> None:
            for calls in seen.values():
                calls.clear()

        with (
            hooks.installed(*self._resolved(arguments, [], replace)) as seen,
            self.model.register_forward_pre_hook(count_calls_anew),
        ):
            yield self.model

    def wiring(self, example: Batch) -> Wiring:
        return wiring_of(self, example)

    def reader(
        self, layers: Sequence[str], views: Callable[..., dict[str, Any]]
    ) -> Callable[..., dict[str, Any]]:
        """PyTorch tells shapes only by running, so the last batch is kept for the next question."""
        last: list[Any] = [None, {}]

        def features_last(key: str, value: Any) -> Any:
            state = outputs.main_tensor(value) if key == OUTPUT else first_tensor(value)
            return state.movedim(1, -1) if self._has_channels_first(key) else state

        @torch.no_grad()
        def read(wanted: Any, number: int, arguments: tuple, *, shapes: bool = False) -> dict:
            if last[0] is not arguments:
                given = Arguments(arguments, {})
                if not self.parts.targets:
                    self.parts = surveyed(self.model, lambda: self.call(given, eval_mode=True))
                found = {k: features_last(k, v) for k, v in self.capture(given, layers, {}).items()}
                whole = views(None, arguments, found)
                last[:] = (
                    arguments,
                    map_tensors(to_host, {n: first_tensor(v) for n, v in whole.items()}),
                )
            return {name: last[1][name] for name in wanted or last[1]}

        return read

    def completed(self, inputs: Inputs) -> Inputs:
        """Name a Transformers model's input, and start its decoder."""
        if not self._is_transformers:
            return inputs
        args, kwargs = inputs.arguments
        if len(args) == 1 and isinstance(name := self.model.main_input_name, str):
            args, kwargs = (), {name: args[0], **kwargs}
        start = getattr(self._config, "decoder_start_token_id", None)
        if start is not None and self._needs_start(Inputs(Arguments(args, kwargs), None)):
            # The decoder reads each label after it has been asked for it.
            labels = kwargs.get("labels", np.zeros((len(inputs), 1), int))
            shifted = np.where(labels < 0, start, labels)[:, :-1]
            kwargs = kwargs | {"decoder_input_ids": np.insert(shifted, 0, start, 1)}
        return inputs.but(
            arguments=Arguments(args, kwargs),
            as_given=inputs.arguments,
            has_decoder="decoder_input_ids" in kwargs,
        )

    def prepared(self, inputs: Inputs) -> Inputs:
        if getattr(self._config, "use_cache", False):
            self._options = {"use_cache": False} | self._options
        args, kwargs = (inputs := self.completed(inputs)).arguments
        if (
            not self._is_transformers
            or args
            or "input_ids" not in kwargs
            or kwargs.keys() - _TEXT
            or kwargs["input_ids"].ndim != 2
        ):
            return inputs
        mask = inputs.mask
        if MASK in kwargs and mask is not None and mask.shape == kwargs[MASK].shape:
            mask = mask & (kwargs[MASK] != 0)
        shortened = inputs.but(any_length=True, mask=mask)
        return shortened if self._ignores_padding(shortened) else inputs

    def survey(self, example: Arguments) -> Survey:
        self.parts = parts = surveyed(self.model, lambda: self.call(example))
        names = {shown(name): count for name, count in parts.calls.items()}
        modules = [name for name, target in parts.targets.items() if target.head is None]
        stacks = collections.defaultdict(list)
        for name in modules:
            stacks[self._has_decoder and "decoder" in name.split(".")].append(name)
        self.blocks = [block for stack in stacks.values() for block in blocks_among(stack)]
        heads = [name for name, target in parts.targets.items() if target.head is not None]
        entries = [n for n in modules if isinstance(parts.targets[n].module, nn.Embedding)]
        return Survey(names, self.blocks, heads, entries, parts.refused, parts.saved_bytes)

    @torch.no_grad()
    def layout(self, example: Batch, layers: Sequence[str], readout: Readout) -> Layout:
        """The second run has edits that change nothing, and must agree with the first."""
        source, wanted = readout.source, [*layers, readout.source]
        found = self.hooked(example.arguments, wanted, {})
        y = self.output_array(found[source], example, readout)
        if not layers:
            return Layout({}, Output(shape_of("y", y)))
        unchanged = dict.fromkeys(layers, first_tensor)
        again = self.hooked((fewer := first_of(example, EXAMPLES - 1)).arguments, wanted, unchanged)
        axes: dict[str, Axes | ValueError] = {}
        for name in layers:
            try:
                axes[name] = self._axes(name, first_tensor(again[name]), first_tensor(found[name]))
            except ValueError as error:
                axes[name] = error
        self.shortcuts = Shortcuts(self, example)
        y_axes = self._axes(source, self.output_array(again[source], fewer, readout), y)
        is_told = source != OUTPUT or self._is_transformers or self._has_channels_first(source)
        is_softmax = outputs.is_softmax(found[source], self._config) and y_axes.width > 1
        output = Output(
            y.shape, y_axes if is_told else None, is_softmax, outputs.is_span(found[source])
        )
        return Layout(axes, output)

    def output_array(self, output: Any, batch: Batch, readout: Readout) -> Tensor:
        """Return the array that Y is read from. A user's y sees the user's own padding."""
        if readout.function is not None and batch.columns is not None:
            output = outputs.in_columns(output, batch.columns, has_decoder=self._has_decoder)
        main = outputs.main_tensor if readout.source == OUTPUT else first_tensor
        return readout.array(output, batch, main)

    def run(
        self, batch: Batch, read: Sequence[str], readout: Readout, gradients: bool, capacity: int
    ) -> "_Pass":
        return _Pass.of(self, batch, readout, read, {}, read if gradients else ())

    def place_of(self, layer: str) -> Tensor:
        module = self.parts.targets[address_of(layer).name or ""].module
        found = (hooks.first_parameter(each) for each in (module, self.model))
        return next((like for like in found if like is not None), torch.empty(0))

    def weights(self) -> list[Any]:
        return [*self.model.parameters(), *self.model.buffers()]

    def embeddings(self) -> Tensor | None:
        with contextlib.suppress(AttributeError, NotImplementedError):
            table = self.model.get_input_embeddings()  # pyright: ignore[reportCallIssue]
            if isinstance(table, nn.Embedding) and not table.weight.is_meta:
                return table.weight.detach()
        return None

    def downsampled(self, lengths: np.ndarray) -> np.ndarray | None:
        frames = getattr(self.model, "_get_feat_extract_output_lengths", None)
        return frames and to_host(frames(torch.as_tensor(lengths)))

    def carries_all(self, layer: str) -> bool:
        return self.shortcuts.carries_all(layer)

    def _resolved(
        self, example: Arguments | None, layers: Sequence[str] | None, replace: Mapping[str, Any]
    ) -> tuple[dict[str, Target], dict[str, int], list[str], dict[str, Any]]:
        """Return the targets and their counts of calls, and both sets of names in full."""
        modules = dict(self.model.named_modules(remove_duplicate=False))
        targets = {name: Target(module) for name, module in modules.items() if name}
        addresses = [address_of(key) for key in (*(layers or ()), *replace)]
        are_plain = (a.name is None or (a.name in targets and not a.path) for a in addresses)
        needs_survey = (
            layers is None
            or not all(are_plain)
            or any(may_hold_the_stream(address.name or "") for address in addresses)
            or any(isinstance(new, tuple) for new in replace.values())
        )
        if needs_survey and example is not None and not self.parts.targets:
            self.parts = surveyed(self.model, lambda: self.call(example, eval_mode=True))
        if example is None and any(a.path or HEADS in (a.name or "") for a in addresses):
            raise ValueError("heads and single calls are found on an input; give example=")
        called = list(map(shown, self.parts.targets or targets))

        def in_full(given: Mapping[str, Any]) -> dict[str, Any]:
            whole = [key.partition("[")[0] for key in given if address_of(key).name in targets]
            return spelled_out(given, list(dict.fromkeys([*called, *whole])))

        layers = [OUTPUT, *called] if layers is None else list(in_full(dict.fromkeys(layers)))
        replace, targets = in_full(replace), targets | self.parts.targets
        require_offered([*layers, *replace], list(targets), self.parts.refused)
        for name in (address_of(key).name for key in (*layers, *replace)):
            if name is not None and name not in targets:
                known = ", ".join([*called, OUTPUT])
                raise ValueError(f"the model has no activation {name!r}; it has {known}")
        counts = {self.parts.targets[n].module: count for n, count in self.parts.calls.items()}
        calls = {name: counts.get(target.module, 1) for name, target in targets.items()}
        return targets, calls, layers, replace

    @torch.no_grad()
    def _needs_start(self, inputs: Inputs) -> bool:
        """Some decoders, as a classifier's, read the encoder's own tokens unless given others."""
        kwargs = inputs.arguments.kwargs
        if not self._has_decoder or "decoder_input_ids" in kwargs:
            return False
        try:
            self.call(inputs.batch(np.zeros(1, int)).arguments)
        except (ValueError, TypeError, AttributeError):
            return True
        return "labels" in kwargs and kwargs["labels"].ndim == 2

    def _has_channels_first(self, key: str) -> bool:
        name = address_of(key).name
        target = Target(self.model) if name is None else self.parts.targets.get(name)
        return (
            target is not None
            and target.head is None
            and target.module in self.parts.channels_first
        )

    def _axes(self, key: str, fewer: Tensor, whole: Tensor) -> Axes:
        shapes = shape_of(key, fewer), shape_of(key, whole)
        axes = axes_between(key, *shapes, channels_first=self._has_channels_first(key))
        rows = axes.rows(whole, EXAMPLES).float().nan_to_num(0, 0, 0)
        moved = axes.rows(fewer, EXAMPLES - 1).float().nan_to_num(0, 0, 0) - rows[:-1]
        if moved.norm() > _UNLIKE * (rows - rows.mean((0, 1))).norm() + 2e-2 * rows.norm():
            raise ValueError(
                f"{key!r} gave other values for the same sequences in a second run, so an edit "
                "could not be told from chance: the model is random in evaluation mode, mixes the "
                "sequences of a batch, or does not keep them in order there"
            )
        return axes

    @torch.no_grad()
    def _ignores_padding(self, inputs: Inputs) -> bool:
        """Return whether the shortest sequence gives the same with some padding as with none."""
        extents = np.where(inputs.extents > 1, inputs.extents, inputs.extents.max())
        index, width = np.array([extents.argmin()]), inputs.arguments.first.shape[1]
        try:
            # Without padding, all that is asked is that the model take a shorter sequence.
            length = int(extents.min()) if extents.min() < width else None
            if length is None:
                self.call(inputs.example().arguments)
                return True
            cut, padded = (
                outputs.main_tensor(self.call(inputs.batch(index, each).arguments))
                for each in (length, length + 2)
            )
        except (RuntimeError, ValueError, IndexError):  # as from a model of one fixed length
            return False
        return are_close(padded[:, : cut.shape[1]], cut)


@dataclasses.dataclass(eq=False)
class _Pass:
    """`kept` has the outputs of the blocks and of the layers, for later passes to start from."""

    adapter: TorchAdapter
    batch: Batch
    readout: Readout
    edits: Mapping[str, Edit]
    values: dict[str, Tensor]
    kept: dict[str, Any]
    graph: Tensor
    taps: dict[str, Tensor]
    output: Any

    @staticmethod
    def of(
        adapter: TorchAdapter,
        batch: Batch,
        readout: Readout,
        read: Sequence[str],
        edits: Mapping[str, Edit],
        gradients: Sequence[str],
    ) -> "_Pass":
        values, taps = {}, {}

        def visit(layer: str, value: Any) -> Tensor:
            state = edits.get(layer, lambda state: state)(first_tensor(value))
            if layer in gradients:
                if not torch.is_grad_enabled():
                    raise ValueError(
                        f"the model turns gradients off around {layer!r}, by no_grad or by "
                        "checkpointing of its own; trace it with that turned off"
                    )
                taps[layer] = state = state.clone().requires_grad_()
            values[layer] = state.detach()
            return state

        replace = {layer: functools.partial(visit, layer) for layer in (*read, *edits, *gradients)}
        keep = [] if gradients or edits else adapter.shortcuts.worth_keeping(read)
        with hooks.differentiating(adapter.model) if gradients else torch.no_grad():
            with adapter.shortcuts.only_wanted_logits(batch, readout) as picked:
                found = adapter.hooked(batch.arguments, [*keep, readout.source], replace)
            output = found.pop(readout.source)
            y = readout.rows(adapter.output_array(output, batch, readout), batch, picked=picked)
        output = output if readout.function is not None and keep else None
        return _Pass(adapter, batch, readout, edits, values, found, y, taps, output)

    @property
    def y(self) -> Tensor:
        return self.graph.detach()

    def vjp(self, cotangent: Tensor) -> dict[str, Tensor]:
        if not self.graph.requires_grad:
            raise ValueError("y is not differentiable in the layers, or comes before them")
        taps, cotangent = list(self.taps.values()), beside(cotangent, self.graph)
        found = torch.autograd.grad(self.graph, taps, cotangent, True, materialize_grads=True)
        return dict(zip(self.taps, found, strict=True))

    def edited(self, edits: Mapping[str, Edit], gradients: Sequence[str], start: int) -> "_Pass":
        shortcuts, batch, readout = self.adapter.shortcuts, self.batch, self.readout
        edits = {**self.edits, **edits}
        skipped = shortcuts.skippable([*edits, *gradients], self.kept, readout)
        is_plain = not gradients and len(edits) == 1
        if is_plain and (start := shortcuts.start_for(batch, readout, next(iter(edits)), start)):
            ((layer, edit),) = edits.items()
            state = edit(self.values[layer])
            y = shortcuts.continued(self._past, skipped, layer, state, start, self.output, readout)
            return dataclasses.replace(self, edits=edits, values={layer: state}, kept={}, graph=y)
        with hooks.replaying(skipped):
            return _Pass.of(self.adapter, batch, readout, (), edits, gradients)

    @functools.cached_property
    def _past(self) -> Past:
        return self.adapter.shortcuts.past_of(self.batch)
