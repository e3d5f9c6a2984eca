"""The fields of a config as command-line options."""

import dataclasses
import inspect
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from rjax.cli.terminal import working


def config_command(
    presets: dict[str, Any],
    run: Callable[..., str | None],
    description: str | None,
    *,
    out_help: str,
    switches: dict[str, str] | None = None,
) -> typer.Typer:
    """An option for each field of a config. The first preset is the default; others are flags.

    `run` gets the config, the folder, a function to show progress with, and each of `switches` by
    name. What it returns is printed.
    """
    (_, default), *others = presets.items()
    switches = switches or {}

    def main(out: Path, **given: Any) -> None:
        with working() as progress:
            chosen = [preset for name, preset in others if given.pop(name)]
            if len(chosen) > 1:
                raise ValueError(f"give only one of --{', --'.join(dict(others))}")
            flags = {name: given.pop(name) for name in switches}
            changes = {n: tuple(v) if isinstance(v, list) else v for n, v in given.items()}
            config = dataclasses.replace(
                chosen[0] if chosen else default,
                **{name: value for name, value in changes.items() if value not in (None, ())},
            )
            message = run(config, out, progress, **flags)
        if message is not None:
            typer.echo(message)

    parameters = [_parameter("out", Path, ..., help=out_help)]
    parameters += [
        _parameter(name, bool, False, f"--{name.replace('_', '-')}", help=text)
        for name, text in ({name: "A preset." for name, _ in others} | switches).items()
    ]
    for name, kind in typing.get_type_hints(type(default)).items():
        repeated = typing.get_origin(kind) is tuple
        kind = list[typing.get_args(kind)[0]] if repeated else kind
        about = {"show_default": str(getattr(default, name)), "help": "Repeatable." * repeated}
        parameters.append(_parameter(name, kind | None, None, **about))
    main.__signature__ = inspect.Signature(parameters)  # pyright: ignore[reportFunctionMemberAccess]
    main.__annotations__ = {p.name: p.annotation for p in parameters}

    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command(help=description)(main)
    return app


def _parameter(name: str, kind: Any, value: Any, *flags: str, **about: Any) -> inspect.Parameter:
    annotation = Annotated[kind, typer.Option(*flags, **about)]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=value, annotation=annotation
    )
