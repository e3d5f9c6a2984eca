"""The commands and their arguments."""

import io
import sys
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from rjax.cli import terminal
from rjax.cli.compile_cache import keep_compiled_programs
from rjax.inputs.arguments import require_scalar
from rjax.inputs.paths import as_path
from rjax.kernels.base import MOST_LANDMARKS
from rjax.routing.options import Exact, Fourier, Method, Nystrom
from rjax.solvers.interface import Relative
from rjax.workflows.files.compare_files import compare_files
from rjax.workflows.files.output import reserved, write_report
from rjax.workflows.files.route_file import route_file
from rjax.workflows.files.settings import KERNELS, Settings, named_options

_MOST_MODES, _MOST_RESAMPLES, _MOST_IN_GRID = 512, 10_000, 64

app = typer.Typer(
    help="Show what a model uses, and how X -> H -> Y routes information through its layers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

MethodName = Literal["auto", "exact", "nystrom", "fourier"]
File = Annotated[
    str, Argument(help="A .npz, .safetensors, .pt or .h5, or a folder of .npy files or of shards.")
]
Out = Annotated[str, Option(metavar="DIR", help="The folder for the page and its JSON.")]
Input = Annotated[str, Option("--x", metavar="NAME", help="The input.")]
Output = Annotated[str, Option("--y", metavar="NAME", help="The output.")]
Ranks = Annotated[str, Option("--k", metavar="K", help="Modes to keep, or ENCODER,DECODER.")]
Kernels = Annotated[str, Option(metavar="KIND", help=f"{', '.join(KERNELS)}; or three, as X,H,Y.")]
Standardize = Annotated[bool, Option("--standardize", help="Z-score every column.")]
Ridge = Annotated[float | None, Option(help="The ridge itself.")]
RelativeRidge = Annotated[
    float | None, Option(help="The ridge as a share of variance; 0.1/sqrt(N) by default.")
]
Approximation = Annotated[MethodName, Option(help="auto is exact while that is quick.")]
Landmarks = Annotated[
    int | None,
    Option(help=f"Features for nystrom or fourier; at most {MOST_LANDMARKS} by default."),
]
Mask = Annotated[
    str | None,
    Option(metavar="NAME", help="1 for real rows, 0 for padding; attention_mask by default."),
]
Seed = Annotated[int, Option(min=0, max=2**31 - 1, help="Chooses everything that is random.")]
Memory = Annotated[
    float | None, Option(min=0, metavar="GB", help="What to stay under; what is free by default.")
]


@app.command()
def trace(
    model: Annotated[str, Argument(help="A Hugging Face name, or a folder.")],
    file: Annotated[
        str,
        Argument(
            help="A text on each line; a table: CSV, TSV, .xlsx, Parquet or JSON; or "
            "example:reviews, example:agreement or example:indirect."
        ),
    ],
    out: Out,
    text: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="The texts; 'text' by default. Twice, it makes pairs."),
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Apply the model's chat template.")] = False,
    y: Annotated[
        str,
        Option("--y", metavar="WHAT", help="logits; entropy; A-B, for two answers; or a layer."),
    ] = "logits",
    answer: Annotated[
        str | None, Option(metavar="COLUMN", help="Y is the log-probability of these answers.")
    ] = None,
    layers: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Such as '*.mlp' or 'heads.*'; the blocks by default."),
    ] = None,
    at: Annotated[
        list[str] | None,
        Option(
            metavar="WHERE",
            help="all (default), first, last, each, a number, the mask token or a column of words.",
        ),
    ] = None,
    y_at: Annotated[
        str | None, Option(metavar="WHERE", help="Where Y is read; for an answer, at the end.")
    ] = None,
    variable: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A column to probe for and to swap.")
    ] = None,
    against: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN",
            help="Counterfactual texts, to rank layers and heads; or VARIABLE=COLUMN, for its use.",
        ),
    ] = None,
    circuit: Annotated[
        bool,
        Option(
            "--circuit",
            help="Find the edges that carry the change to --against COLUMN. Each variable's "
            "values there are in COLUMN_VARIABLE.",
        ),
    ] = False,
    maps: Annotated[
        bool | None,
        Option(
            "--map/--no-map",
            help="Map layers by positions; done with variables, --against or one Y for each text.",
        ),
    ] = None,
    control: Annotated[
        bool, Option("--control", help="Add the model with random weights.")
    ] = False,
    tokens: Annotated[
        int | None, Option(min=1, metavar="N", help="The most tokens to take from the whole file.")
    ] = None,
    length: Annotated[
        int | None, Option(min=2, metavar="N", help="The most tokens of one text; 256 by default.")
    ] = None,
    cotangents: Annotated[
        int | None, Option(min=1, metavar="N", help="Backward passes for each batch.")
    ] = None,
    k: Ranks = "8",
    seed: Seed = 0,
    device: Annotated[
        str | None,
        Option(
            metavar="NAME", help="cpu, cuda, cuda:1, mps, or auto to spread it; a GPU by default."
        ),
    ] = None,
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"] | None,
        Option(help="auto is as it was saved, and the default except on a CPU."),
    ] = None,
    revision: Annotated[
        str | None, Option(metavar="NAME", help="A branch, tag or commit on the hub.")
    ] = None,
) -> None:
    """Find what each layer of a model holds and what the model uses, and write a report.

    Many options may be repeated. After a kill, the same command goes on.
    """
    with terminal.working() as progress, reserved(out) as folder:
        try:
            from rjax.io.texts import example_at
            from rjax.workflows.tracing.texts import Loading, Request, trace_texts
        except ModuleNotFoundError as error:
            raise ValueError(
                f'tracing needs {error.name}; in a clone of rjax, run: pip install ".[hf]"'
            ) from error

        places, variables = (tuple(dict.fromkeys(each)) for each in (at or ["all"], variable or ()))
        asked = text or (), chat, y, answer, layers or (), places, y_at, variables, against or ()
        sizes = tokens, length, cotangents, _ranks(k)
        request = Request(
            *asked, circuit, maps, control, *sizes, seed, Loading(device, dtype, revision)
        )
        name = file.removeprefix("example:")
        path = as_path(file) if name == file else example_at(name)
        report = trace_texts(model, path, request, folder, progress)
    terminal.show_trace(report, folder)


@app.command()
def route(
    file: File,
    x: Input,
    h: Annotated[
        list[str], Option("--h", metavar="NAME", help="A hidden state. Repeat it for a depth view.")
    ],
    y: Output,
    out: Out,
    k: Ranks = "8",
    kernel: Kernels = "rbf",
    standardize: Standardize = False,
    mask: Mask = None,
    labels: Annotated[str | None, Option(metavar="NAME", help="Text to show for each row.")] = None,
    groups: Annotated[
        str | None, Option(metavar="NAME", help="Each row's sequence, if H has no axis for it.")
    ] = None,
    shifts: Annotated[bool, Option("--shifts", help="The rows are one time series.")] = False,
    covariates: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="An array to regress out, or 'position'. May be repeated."),
    ] = None,
    scales: Annotated[
        str | None, Option(metavar="S,S,...", help="Add a grid: multiples of the bandwidth on H.")
    ] = None,
    ridges: Annotated[str | None, Option(metavar="R,R,...", help="Add a grid of ridges.")] = None,
    relative_ridges: Annotated[
        str | None, Option(metavar="R,R,...", help="Add a grid of ridges, as shares of variance.")
    ] = None,
    resamples: Annotated[
        int | None, Option(help="Refits for the intervals, 32 or 12 by default; 0 skips them.")
    ] = None,
    ridge: Ridge = None,
    relative_ridge: RelativeRidge = None,
    method: Approximation = "auto",
    landmarks: Landmarks = None,
    seed: Seed = 0,
    memory: Memory = None,
    stream: Annotated[
        bool, Option("--stream", help="Read the file in blocks, even if it fits in memory.")
    ] = False,
) -> None:
    """Route a file of activations, test the modes on held-out rows, and write a report.

    All axes of H but the last are rows. With two or more of them, the first marks the sequences.
    """
    with terminal.working() as progress:
        if resamples and not 2 <= resamples <= _MOST_RESAMPLES:
            raise ValueError(f"--resamples takes 0, or 2 to {_MOST_RESAMPLES:,}, not {resamples}")
        settings = Settings(
            x=x,
            h=tuple(dict.fromkeys(h)),
            y=y,
            mask=mask,
            labels=labels,
            groups=groups,
            shifts=shifts,
            k=_ranks(k),
            options=named_options(
                _kernel_names(kernel),
                standardize,
                _ridge(ridge, relative_ridge),
                _method(method, landmarks),
                seed,
            ),
            covariates=tuple(dict.fromkeys(covariates or ())),
            resamples=resamples,
            scales=_numbers("--scales", scales, zero_ok=False),
            ridges=(
                *_numbers("--ridges", ridges),
                *map(Relative, _numbers("--relative-ridges", relative_ridges)),
            ),
        )
        limit = memory and memory * 1e9
        with reserved(out) as folder:
            report = route_file(
                as_path(file), settings, folder, progress=progress, memory=limit, stream=stream
            )
    terminal.show(report, folder)


@app.command()
def compare(
    first: File,
    second: File,
    x: Input,
    h: Annotated[
        list[str], Option("--h", metavar="NAME", help="The hidden state, or one for each file.")
    ],
    y: Output,
    out: Out,
    k: Ranks = "8",
    kernel: Kernels = "rbf",
    standardize: Standardize = False,
    mask: Mask = None,
    ridge: Ridge = None,
    relative_ridge: RelativeRidge = None,
    method: Approximation = "auto",
    landmarks: Landmarks = None,
    seed: Seed = 0,
    memory: Memory = None,
    layers: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERN", help="Arrays for the map of layers; those named like --h by default."
        ),
    ] = None,
) -> None:
    """Compare two systems that were run on the same inputs: spectra, modes and routing."""
    with terminal.working() as progress:
        if len(h) > 2:
            raise ValueError("give --h once, or once for each file")
        settings = Settings(
            x=x,
            h=(h[0], h[-1]),
            y=y,
            mask=mask,
            k=_ranks(k),
            options=named_options(
                _kernel_names(kernel),
                standardize,
                _ridge(ridge, relative_ridge),
                _method(method, landmarks),
                seed,
            ),
        )
        limit = memory and memory * 1e9
        with reserved(out) as folder:
            files = as_path(first), as_path(second)
            report = compare_files(
                files, settings, folder, progress=progress, memory=limit, layers=layers or ()
            )
    terminal.show_comparison(report, folder)


@app.command()
def demo(
    name: Annotated[
        Literal["grokking", "mess3"], Argument(help="Modular addition, or the belief fractal.")
    ] = "grokking",
    out: Out = "rjax-demo",
    seed: Annotated[int, Option(min=0, max=2**31 - 1, help="Chooses the network and data.")] = 0,
) -> None:
    """Train a small network, route it, and write a report. It takes about a minute."""
    with terminal.working() as progress, reserved(out) as folder:
        from rjax.workflows import demos  # it loads Flax, which `route` does without

        report = demos.DEMOS[name](seed, progress)
        write_report(report, folder, progress)
    terminal.show(report, folder)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal can show σ
    keep_compiled_programs()
    app(prog_name="rjax")


def _ranks(text: str) -> tuple[int, int]:
    parts = [part.strip() for part in text.split(",")]
    if len(parts) > 2 or not all(p.isdecimal() and 1 <= int(p) <= _MOST_MODES for p in parts):
        raise ValueError(f"--k takes one or two numbers from 1 to {_MOST_MODES}, not {text!r}")
    return int(parts[0]), int(parts[-1])


def _numbers(option: str, text: str | None, *, zero_ok: bool = True) -> tuple[float, ...]:
    try:
        values = () if text is None else tuple(map(float, text.split(",")))
    except ValueError as error:
        raise ValueError(f"{option} takes numbers between commas, not {text!r}") from error
    if len(values) > _MOST_IN_GRID:
        raise ValueError(f"{option} takes at most {_MOST_IN_GRID} numbers, not {len(values)}")
    for value in values:
        require_scalar(f"each of {option}", value, zero_ok=zero_ok)
    return values


def _kernel_names(text: str) -> tuple[str, ...]:
    names = tuple(name.strip().lower() for name in text.split(","))
    if len(names) not in (1, 3) or not set(names) <= KERNELS.keys():
        raise ValueError(f"--kernel takes one or three of {', '.join(KERNELS)}, not {text!r}")
    return names * (3 // len(names))


def _ridge(absolute: float | None, relative: float | None) -> float | Relative | None:
    if absolute is not None and relative is not None:
        raise ValueError("give --ridge or --relative-ridge, not both")
    return absolute if relative is None else Relative(relative)


def _method(name: MethodName, landmarks: int | None) -> Method | None:
    if name == "exact":
        if landmarks is not None:
            raise ValueError("--landmarks does not go with --method exact")
        return Exact()
    if landmarks is None:
        if name == "auto":
            return None
        landmarks = MOST_LANDMARKS
    return Fourier(landmarks) if name == "fourier" else Nystrom(landmarks)
