"""A recipe's command, and the stored form of its config."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import typer
from jax.sharding import Mesh

from rjax import models
from train.options import config_command

_DEVICE_SWITCHES = {
    "data_parallel": "Split each batch over all devices.",
    "distributed": "The same, as one of the processes of a cluster job.",
}


def settings_of(config: Any, *free: str) -> dict[str, Any]:
    """What a resumed run must share with the stored one: every field but those named `free`."""
    skipped = {"log_every", "checkpoint_every", *free}
    return {name: v for name, v in dataclasses.asdict(config).items() if name not in skipped}


def stored_config(kind: Any, directory: Path | str) -> Any:
    stored = models.load_settings(directory)
    names = {field.name for field in dataclasses.fields(kind)} & stored.keys()
    return kind(**{n: tuple(v) if isinstance(v := stored[n], list) else v for n in names})


def command(
    presets: dict[str, Any], run: Callable[..., Any], description: str | None
) -> typer.Typer:
    def main(
        config: Any, out: Path, progress: Callable, *, data_parallel: bool, distributed: bool
    ) -> str | None:
        mesh = _every_device(join=distributed) if data_parallel or distributed else None
        speaks = jax.process_index() == 0
        result = run(config, out, progress=lambda log: speaks and progress(str(log)), mesh=mesh)
        return f"{result}\nCheckpoints are in {out}" if speaks else None

    out_help = "For checkpoints. A run there is resumed."
    return config_command(presets, main, description, out_help=out_help, switches=_DEVICE_SWITCHES)


def _every_device(*, join: bool) -> Mesh:
    if join and not jax.distributed.is_initialized():
        jax.distributed.initialize()
    return Mesh(jax.devices(), ("rows",))
