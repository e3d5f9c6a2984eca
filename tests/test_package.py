import inspect
import subprocess
import sys

import pytest

import rjax

CHECK = """
import sys, jax
before = dict(jax.config.values)
import rjax
assert not {"flax", "matplotlib", "optax", "orbax"} & set(sys.modules)
assert all(jax.config.values[name] == value for name, value in before.items())
jax.config.update("jax_num_cpu_devices", 2)  # refused once a backend has started
"""


def test_importing_loads_nothing_heavy_and_changes_no_setting():
    subprocess.run([sys.executable, "-c", CHECK], check=True)


@pytest.mark.parametrize(
    "module", [rjax, rjax.processes, rjax.models, rjax.stats, rjax.mechanics, rjax.calculus]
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
            assert loose in ([], ["others"]), name
