import inspect
import re
import subprocess
import sys

import pytest

import rjax

CHECK = """
import sys, jax
before = dict(jax.config.values)
import rjax
assert not {"flax", "matplotlib", "optax", "orbax", "torch"} & set(sys.modules)
assert all(jax.config.values[name] == value for name, value in before.items())
jax.config.update("jax_num_cpu_devices", 2)  # refused once a backend has started
"""


def test_importing_loads_nothing_heavy_and_changes_no_setting():
    subprocess.run([sys.executable, "-c", CHECK], check=True)


@pytest.mark.parametrize(
    "module",
    [rjax, rjax.processes, rjax.models, rjax.stats, rjax.mechanics, rjax.calculus, rjax.causal],
)
def test_public_names_are_documented_and_options_are_keyword_only(module):
    for name in module.__all__:
        public = getattr(module, name)
        assert public.__doc__, name
        # What defines a process is no option: mess3(0.05, 0.85).
        if inspect.isfunction(public) and module is not rjax.processes:
            parameters = inspect.signature(public).parameters.values()
            loose = [
                p.name for p in parameters if p.default is not p.empty and p.kind != p.KEYWORD_ONLY
            ]
            assert loose in ([], ["others"], ["y"], ["b"], ["downstream"]), name  # may be left out


def section(doc, title):
    """The indented lines under a heading of a docstring."""
    found = re.search(rf"^{title}:\n((?:    .*\n|\n)*)", doc + "\n", re.MULTILINE)
    return found[1].strip("\n") if found else ""


def missing_from_docstring(function):
    doc = inspect.getdoc(function) or ""
    entries = re.findall(r"^    (\w+(?:, \w+)*):", section(doc, "Args"), re.MULTILINE)
    named = {name for entry in entries for name in entry.split(", ")}
    unnamed = [name for name in inspect.signature(function).parameters if name not in named]
    missing = [f"Args for {', '.join(unnamed)}"] if unnamed else []
    if not section(doc, "Returns"):
        missing.append("Returns")
    if ">>>" not in section(doc, "Example"):
        missing.append("Example")
    return missing


@pytest.mark.parametrize(
    "module",
    [
        rjax,
        rjax.stream,
        rjax.stats,
        rjax.calculus,
        rjax.causal,
        rjax.mechanics,
        rjax.processes,
        rjax.models,
    ],
    ids=lambda module: module.__name__,
)
def test_public_functions_document_every_argument_their_result_and_an_example(module):
    faults = []
    for name in module.__all__:
        public = getattr(module, name)
        is_function = callable(public) and not inspect.isclass(public)
        if is_function and (missing := missing_from_docstring(public)):
            faults.append(f"{module.__name__}.{name} lacks {'; '.join(missing)}")
    assert not faults, "\n".join(faults)
