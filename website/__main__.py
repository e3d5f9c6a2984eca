"""Build the site into build/site. Any warning, such as a broken link or anchor, is an error."""

import re
import shutil
import tempfile
from pathlib import Path

from sphinx.cmd.build import build_main

from website import api, tutorials

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
SITE = ROOT / "build" / "site"
TUTORIALS = [
    "what_is_used",
    "circuit_to_steering",
    "first_routing",
    "flax_model",
    "pytorch_activations",
    "belief_geometry",
    "sweeps_and_streams",
]
# A page of docs/ that is not named here goes under "Guides", in the order of the README's links.
RESEARCH = ["docs/findings", "docs/papers", "docs/speed", "docs/numerics"]
REFERENCE = ["docs/formats", "docs/claims", *(f"reference/{module}" for module in api.MODULES)]


def gather(source: Path) -> None:
    """Lay the pages out as in the repository, so that their links work in both."""
    for folder in ("docs", "notebooks"):
        shutil.copytree(ROOT / folder, source / folder)
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    pages = {"index.md": readme + navigation(readme)}
    for path in (ROOT / "docs").glob("*.md"):
        pages[f"docs/{path.name}"] = path.read_text(encoding="utf-8")
    for path in tutorials.NOTEBOOKS.glob("*.py"):
        pages[f"notebooks/{path.stem}.md"] = tutorials.page(path)
    pages |= {f"reference/{module}.rst": text for module, text in api.pages().items()}

    (source / "reference").mkdir()
    to_tutorial = re.compile(rf"\b({'|'.join(TUTORIALS)})\.py\)")
    for name, text in pages.items():
        (source / name).write_text(to_tutorial.sub(r"\1.md)", text), encoding="utf-8")


def navigation(readme: str) -> str:
    listed = re.findall(r"\((docs/\w+)\.md\)", readme.partition("## Documentation")[2])
    present = sorted(f"docs/{path.stem}" for path in (ROOT / "docs").glob("*.md"))
    placed = [*RESEARCH, *REFERENCE]
    parts = {
        "Tutorials": [f"notebooks/{name}" for name in TUTORIALS],
        "Guides": [page for page in dict.fromkeys(listed + present) if page not in placed],
        "Research": RESEARCH,
        "Reference": REFERENCE,
    }
    return "".join(
        "\n".join(["", "```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```", ""])
        for caption, pages in parts.items()
    )


def main() -> int:
    shutil.rmtree(SITE, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        gather(source)
        options = ["--quiet", "--fail-on-warning", "--nitpicky", "--conf-dir", str(HERE)]
        status = build_main([*options, "--doctree-dir", f"{scratch}/trees", str(source), str(SITE)])
    if not status:
        print(f"Wrote {SITE / 'index.html'}")
    return status


if __name__ == "__main__":
    raise SystemExit(main())
