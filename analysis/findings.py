"""Redraw the figures of docs/findings.md from the JSON beside them, and rewrite docs/claims.md.

To publish a new run, first copy its NAME.json into docs/findings/.
"""

import importlib
import re
from pathlib import Path

from analysis.study import Study

PAGE = Path(__file__).parents[1] / "docs" / "claims.md"
FOLDER = PAGE.with_name("findings")
_TABLE = re.compile(r"(<!-- claims: ([a-z0-9_ ]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def study(name: str) -> Study:
    return importlib.import_module(f"analysis.{name}").STUDY


def with_tables(page: str) -> str:
    """The page, with each table as the stored results make it."""
    return _TABLE.sub(lambda found: f"{found[1]}\n{_table(found[2].split())}\n{found[3]}", page)


def _table(names: list[str]) -> str:
    rows = [("Claim or question", "The paper", "rjax", "Verdict", "Study"), ("---",) * 5]
    for name in names:
        claims = study(name).claims(study(name).load(FOLDER))
        rows += [(c.text, c.paper, c.ours, f"**{c.verdict}**", f"`{name}`") for c in claims]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    for stored in FOLDER.glob("*.json"):
        study(stored.stem).present(FOLDER)
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
