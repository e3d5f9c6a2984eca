"""A recipe's config as command-line options, and its stored form."""

import dataclasses
import inspect
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import jax
import typer
from jax.sharding import Mesh

from rjax import models
from rjax.cli.terminal import working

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
    """An option for each field of a config. The first preset is the default; others are flags."""
    (_, default), *others = presets.items()

    def main(out: Path, data_parallel: bool, distributed: bool, **given: Any) -> None:
        with working() as progress:
            chosen = [preset for name, preset in others if given.pop(name)]
            if len(chosen) > 1:
                raise ValueError(f"give only one of --{', --'.join(dict(others))}")
            changes = {n: tuple(v) if isinstance(v, list) else v for n, v in given.items()}
            config = dataclasses.replace(
                chosen[0] if chosen else default,
                **{name: value for name, value in changes.items() if value not in (None, ())},
            )
            mesh = _every_device(join=distributed) if data_parallel or distributed else None
            speaks = jax.process_index() == 0
            result = run(config, out, progress=lambda log: speaks and progress(str(log)), mesh=mesh)
        if speaks:
            typer.echo(f"{result}\nCheckpoints are in {out}")

    def parameter(name: str, kind: Any, value: Any, *flags: str, **about: Any) -> inspect.Parameter:
        annotation = Annotated[kind, typer.Option(*flags, **about)]
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=value, annotation=annotation
        )

    parameters = [parameter("out", Path, ..., help="For checkpoints. A run there is resumed.")]
    switches = {name: "A preset." for name, _ in others} | _DEVICE_SWITCHES
    parameters += [
        parameter(name, bool, False, f"--{name.replace('_', '-')}", help=text)
        for name, text in switches.items()
    ]
    for name, kind in typing.get_type_hints(type(default)).items():
        repeated = typing.get_origin(kind) is tuple
        kind = list[typing.get_args(kind)[0]] if repeated else kind
        about = {"show_default": str(getattr(default, name)), "help": "Repeatable." * repeated}
        parameters.append(parameter(name, kind | None, None, **about))
    main.__signature__ = inspect.Signature(parameters)  # pyright: ignore[reportFunctionMemberAccess]
    main.__annotations__ = {p.name: p.annotation for p in parameters}

    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command(help=description)(main)
    return app


def _every_device(*, join: bool) -> Mesh:
    if join and not jax.distributed.is_initialized():
        jax.distributed.initialize()
    return Mesh(jax.devices(), ("rows",))
