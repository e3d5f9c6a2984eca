import ast
import dataclasses
import importlib
import json
from pathlib import Path

import numpy as np
import pytest

import analysis
from analysis import findings
from analysis.circuits import crossing, halfway
from analysis.claims import at_most, claim, question, spread

SOURCES = sorted(Path(analysis.__file__).parent.rglob("*.py"))
STUDIES = sorted(
    path.parent.name if path.stem == "study" else path.stem
    for path in SOURCES
    if "\nSTUDY = " in path.read_text(encoding="utf-8")
)


def test_the_tables_are_those_of_the_stored_results():
    page = findings.PAGE.read_text(encoding="utf-8")
    conclusions = findings.FOLDER.with_suffix(".md").read_text(encoding="utf-8")
    assert findings.with_tables(page) == page
    for name in STUDIES:
        assert f"| `{name}` |" in page
        assert f"(findings/{name}.png)" in conclusions


@pytest.mark.parametrize("name", STUDIES)
def test_the_stored_results_are_of_the_default_command(name):
    stored = json.loads((findings.FOLDER / f"{name}.json").read_bytes())
    assert stored["settings"] == json.loads(
        json.dumps(dataclasses.asdict(findings.study(name).full))
    )
    assert len(stored["settings"]["seeds"]) >= 3
    assert stored["warnings"] == []


def test_the_studies_import_only_public_names():
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("rjax"):
                public = getattr(importlib.import_module(node.module), "__all__", [])
                assert {alias.name for alias in node.names} <= set(public), path


def test_verdicts_go_by_the_seeds():
    def verdict(held, seeds):
        return claim("", "", "", np.arange(seeds) < held).verdict

    assert [verdict(held, 3) for held in (3, 2, 1)] == ["holds (3/3)", "mixed (2/3)", "fails (1/3)"]
    assert [verdict(held, 10)[:5] for held in (9, 8, 6, 5)] == ["holds", "mixed", "mixed", "fails"]
    assert question("", "", np.nan < 1).verdict == "no"


def test_figures_are_not_flattered():
    assert [spread([1, 2, 3], 1), spread([-1e-4, 1e-4])] == ["2.0 ± 1.0", "0.00"]
    assert at_most([1e-7, -2.1e-6]) == "≤ 3e-06"


def test_a_crossing_counts_only_if_it_lasts():
    steps, curves = np.arange(4) * 10, np.array([[0, 1, 0, 1], [0, 1, 1, 0], [1, 1, 1, 1]])
    np.testing.assert_array_equal([crossing(steps, c, 0.5) for c in curves], [25, np.nan, 0])
    assert halfway(steps, np.array([0, 0.6, 0.6, 1]), 10) == pytest.approx(25)
