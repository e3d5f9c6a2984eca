"""What is asked of each kind of model, so that nothing else need know which kind it has."""

import abc
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from rjax.numerics.devices import Tensor
from rjax.sites.axes import Axes
from rjax.sites.inputs import Arguments, Batch, Inputs
from rjax.sites.outputs import Output, Readout
from rjax.sites.wiring import Wiring

Module: TypeAlias = Any  # of Flax or of PyTorch, neither of which is loaded until it is needed
Edit = Callable[[Tensor], Tensor]


class Pass(Protocol):
    """One run of a model on a batch. Values and gradients have the model's own axes."""

    @property
    def y(self) -> Tensor: ...

    @property
    def values(self) -> Mapping[str, Tensor]: ...

    def vjp(self, cotangent: Tensor) -> Mapping[str, Tensor]:
        """Return the gradient of ⟨cotangent, y⟩ in each layer, if gradients were asked for."""
        ...

    def edited(self, edits: Mapping[str, Edit], gradients: Sequence[str], start: int) -> "Pass":
        """Run again, with edits from the position `start` on, for the gradients of some layers."""
        ...


class Survey(NamedTuple):
    """What a run on an example shows of a model.

    Attributes:
        calls: How often each layer runs, in the order that they finish.
        blocks, heads: Which of them are those.
        entries: The first layers, in which tokens may become vectors.
        refused: For each part that failed its check, why.
        saved_bytes: About what a backward pass needs kept, for the whole example.
    """

    calls: dict[str, int]
    blocks: list[str]
    heads: list[str]
    entries: list[str]
    refused: dict[str, str]
    saved_bytes: int


class Layout(NamedTuple):
    """The axes of some layers, or why one has none; and the array that Y is read from."""

    layers: Mapping[str, Axes | ValueError]
    output: Output


class Adapter(abc.ABC):
    """A model with its static options. The defaults suit one of which nothing more is known.

    Attributes:
        size: The number of parameters.
        is_causal: Whether it is known to read only earlier positions.
    """

    size = 0
    is_causal = False

    @abc.abstractmethod
    def run(
        self, batch: Batch, read: Sequence[str], readout: Readout, gradients: bool, capacity: int
    ) -> Pass:
        """Run a batch, which has at most `capacity` sequences."""

    @abc.abstractmethod
    def place_of(self, layer: str) -> Tensor:
        """Return any array on the device that computes this layer."""

    def completed(self, inputs: Inputs) -> Inputs:
        """Return the inputs with what the model needs beside them."""
        return inputs

    def weights(self) -> list[Any]:
        """Return all the arrays that it holds."""
        return []

    def embeddings(self) -> Tensor | None:
        """Return the table of the tokens' embeddings, if it is known."""
        return None

    def carries_all(self, layer: str) -> bool:
        """Return whether the output is known to depend on the inputs through this layer alone."""
        return False


class ModuleAdapter(Adapter):
    """An adapter for a network of named submodules."""

    def prepared(self, inputs: Inputs) -> Inputs:
        """Return the `completed` inputs, marked if the model takes any length of them."""
        return self.completed(inputs)

    def downsampled(self, lengths: np.ndarray) -> np.ndarray | None:
        """Return how many frames the model makes of sounds this long, if it says."""
        return None

    @abc.abstractmethod
    def survey(self, example: Arguments) -> Survey: ...

    @abc.abstractmethod
    def layout(self, example: Batch, layers: Sequence[str], readout: Readout) -> Layout:
        """Find the axes of layers from a batch of `EXAMPLES` sequences, and of Y from any."""

    @abc.abstractmethod
    def wiring(self, example: Batch) -> Wiring:
        """Return the stages of a transformer that has been surveyed, or say why there are none."""

    @abc.abstractmethod
    def edited(self, edits: Mapping[str, Edit], example: Any) -> AbstractContextManager:
        """Do what `models.edited` says."""

    @abc.abstractmethod
    def capture(
        self, arguments: Arguments, layers: Sequence[str] | None, replace: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Do what `models.capture` says."""

    @abc.abstractmethod
    def reader(
        self, layers: Sequence[str], views: Callable[..., dict[str, Tensor]]
    ) -> Callable[..., dict[str, Tensor]]:
        """Return a function of (wanted views, a batch's number, its arguments, `shapes` alone).

        `views` takes the wanted names, the arguments and the activations, whose features are last.
        """


def adapter_for(
    model: Module, options: Mapping[str, Any], variables: Any = None, eval_mode: bool = True
) -> ModuleAdapter:
    if not isinstance(eval_mode, bool):
        raise ValueError(f"eval_mode must be True or False, not {eval_mode!r}")
    # No one has a model of a library that is not loaded.
    if (torch := sys.modules.get("torch")) and isinstance(model, torch.nn.Module):
        from rjax.sites.pytorch.adapter import TorchAdapter

        return TorchAdapter(model, options, eval_mode)
    from rjax.sites.flax.adapter import FlaxAdapter

    return FlaxAdapter(model, options, variables, eval_mode)
