"""What the recipes for HMMs and EHMMs share."""

import dataclasses
import inspect
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import jax
from flax import nnx
from jax.sharding import Mesh

import rjax
from rjax import models
from rjax.io.arrays import open_arrays
from rjax.processes import Process
from train.command import settings_of, stored_config

QUICK_FIELDS: dict[str, Any] = {"depth": 1, "heads": 1, "width": 16, "length": 6, "batch": 32}
QUICK_FIELDS |= {"learning_rate": 1e-2, "steps": 200}


@dataclasses.dataclass(frozen=True)
class SequenceConfig:
    """`process` is a name, or a file of matrices. `parameters` are its arguments, as JSON."""

    process: str = ""
    parameters: str = "{}"
    model: Literal["transformer", "gru"] = "transformer"
    depth: int = 2
    heads: int = 2
    width: int = 64
    layer_norm: bool = True
    length: int = 10
    batch: int = 128
    learning_rate: float = 3e-3
    steps: int = 5000
    seeds: tuple[int, ...] = (0,)
    log_every: int = 100
    checkpoint_every: int = 500

    def distribution(self) -> Process:
        raise NotImplementedError

    def builder(self, symbols: int) -> Callable[[nnx.Rngs], Any]:
        sizes: dict[str, Any] = {"depth": self.depth, "width": self.width}
        if self.model == "gru":
            return lambda rngs: models.GRU(symbols, rngs=rngs, **sizes)
        return lambda rngs: models.Transformer(
            symbols,
            self.length - 1,
            heads=self.heads,
            layer_norm=self.layer_norm,
            rngs=rngs,
            **sizes,
        )

    def named(self, makers: Mapping[str, Callable[..., Any]]) -> Any:
        """The process of that name. A random one takes `seed` in place of its key."""
        if self.process not in makers:
            raise ValueError(f"process {self.process!r} is no file, nor one of {', '.join(makers)}")
        maker = makers[self.process]
        try:
            arguments = {**json.loads(self.parameters)}
            if "key" in inspect.signature(maker).parameters:
                arguments["key"] = jax.random.key(arguments.pop("seed", 0))
            inspect.signature(maker).bind(**arguments)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"parameters must be a JSON object for {self.process}: {error}"
            ) from error
        return maker(**arguments)

    def arrays(self, *required: str) -> dict[str, Any] | None:
        """The file's matrices and vectors, or None if `process` is no file."""
        if not Path(self.process).suffix and not Path(self.process).is_dir():
            return None
        source = open_arrays(Path(self.process))
        return {name: source.read(name) for name in dict.fromkeys([*required, *source.names])}


def run(
    config: SequenceConfig,
    out: Path | str,
    *,
    progress: Callable | None = None,
    mesh: Mesh | None = None,
) -> models.Run:
    process = config.distribution()
    return rjax.train_on_process(
        config.builder(process.symbols),
        process,
        length=config.length,
        steps=config.steps,
        batch=config.batch,
        learning_rate=config.learning_rate,
        seeds=config.seeds,
        log_every=config.log_every,
        checkpoint_every=config.checkpoint_every,
        directory=out,
        settings=settings_of(config) | {"symbols": process.symbols},
        progress=progress,
        mesh=mesh,
    )


def load(kind: Any, directory: Path | str) -> tuple[Any, models.Run]:
    config = stored_config(kind, directory)
    symbols = models.load_settings(directory)["symbols"]  # the file of matrices may have moved
    return config, models.load_run(directory, config.builder(symbols))
