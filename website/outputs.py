"""Run the tutorials, and store what they print and draw: `python -m website.outputs [NAME ...]`."""

import contextlib
import io
import json
import shutil
import sys
import tempfile
import warnings

import matplotlib
from matplotlib import pyplot
from PIL import Image

from website.tutorials import NOTEBOOKS, OUTPUTS, cells_of, digest


def store(name: str) -> None:
    folder = OUTPUTS / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    cells = cells_of(NOTEBOOKS / f"{name}.py")
    variables, outputs = {"__name__": "__main__"}, []
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for number, source in enumerate(c.source for c in cells if c.cell_type == "code"):
            text = _run(source, variables)
            figures = [f"{number}_{figure}.png" for figure in pyplot.get_fignums()]
            for file, figure in zip(figures, pyplot.get_fignums(), strict=True):
                drawn = io.BytesIO()
                pyplot.figure(figure).savefig(drawn, dpi=110)
                Image.open(drawn).convert("RGB").quantize().save(folder / file, optimize=True)
            pyplot.close("all")
            outputs.append({"text": text, "figures": figures})
    document = {"code": digest(cells), "cells": outputs}
    text = json.dumps(document, indent=1, ensure_ascii=False)
    (folder / "cells.json").write_text(text + "\n", encoding="utf-8")


def _run(source: str, variables: dict) -> str:
    """What the cell prints, with its warnings."""
    with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")
        warnings.showwarning = lambda message, category, *_, **__: print(
            f"{category.__name__}: {message}"
        )
        exec(source, variables)
    return printed.getvalue()


if __name__ == "__main__":
    matplotlib.use("agg")
    for chosen in sys.argv[1:] or sorted(path.stem for path in NOTEBOOKS.glob("*.py")):
        store(chosen)
