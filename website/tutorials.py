"""A tutorial as a page, with the outputs that `website.outputs` stored."""

import hashlib
import json
from pathlib import Path
from typing import Any

import jupytext

NOTEBOOKS = Path(__file__).resolve().parents[1] / "notebooks"
OUTPUTS = NOTEBOOKS / "outputs"


def cells_of(path: Path) -> list[Any]:
    return jupytext.read(path, fmt="py:percent").cells


def digest(cells: list[Any]) -> str:
    """Of the code alone, so that the prose can change without a new run."""
    code = [cell.source.strip() for cell in cells if cell.cell_type == "code"]
    return hashlib.sha256("\n\n".join(code).encode()).hexdigest()[:16]


def page(path: Path) -> str:
    cells = cells_of(path)
    file = OUTPUTS / path.stem / "cells.json"
    stored = json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
    if stored.get("code") != digest(cells):
        raise SystemExit(f"{path.name} has changed: run python -m website.outputs {path.stem}")

    outputs, parts = iter(stored["cells"]), []
    for cell in cells:
        if cell.cell_type != "code":
            parts.append(cell.source)
            continue
        output = next(outputs)
        parts.append(f"```python\n{cell.source.strip()}\n```")
        if output["text"]:
            parts.append(f"```{{code-block}} text\n:class: printed\n\n{output['text']}```")
        parts += [f"![What the code draws](outputs/{path.stem}/{f})" for f in output["figures"]]
    parts.append(f"{{download}}`Download this tutorial <{path.name}>`.")
    return "\n\n".join(parts) + "\n"
