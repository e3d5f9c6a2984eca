import functools
import importlib.util
import inspect
import re
from pathlib import Path

import rjax

PAGE = (Path(__file__).parents[1] / "docs" / "papers.md").read_text(encoding="utf-8")
TABLES = "\n".join(line for line in PAGE.splitlines() if line.startswith("|"))
SUBSECTIONS = {"1": 3, "2": 5, "3": 7, "4": 4, "5": 3, "6": 2, "B": 3, "C": 5, "D": 7}


def public(owner, name):
    assert not inspect.ismodule(owner) or name in owner.__all__, name
    return getattr(owner, name)


def test_every_name_is_public_and_every_command_exists():
    for name in re.findall(r"`([\w.]+)`", PAGE):
        package, *path = name.split(".")
        if package == "rjax":
            functools.reduce(public, path, rjax)
        else:
            assert importlib.util.find_spec(name), name


def test_every_section_of_the_report_has_a_row():
    listed = {s for cell in re.findall(r"^\| (.*?) \|", TABLES, re.M) for s in cell.split(", ")}
    sections = {f"{s}.{i + 1}" for s, count in SUBSECTIONS.items() for i in range(count)}
    assert sections | {"A"} <= listed
