import inspect
import subprocess
import sys

import rjax

CHECK = """
import sys, jax
before = dict(jax.config.values)
import rjax
assert not {"flax", "matplotlib"} & set(sys.modules)
assert all(jax.config.values[name] == value for name, value in before.items())
jax.config.update("jax_num_cpu_devices", 2)  # refused once a backend has started
"""


def test_importing_loads_nothing_heavy_and_changes_no_setting():
    subprocess.run([sys.executable, "-c", CHECK], check=True)


def test_public_names_are_documented_and_options_are_keyword_only():
    for name in rjax.__all__:
        public = getattr(rjax, name)
        assert public.__doc__, name
        if inspect.isfunction(public):
            parameters = inspect.signature(public).parameters.values()
            loose = [
                p.name for p in parameters if p.default is not p.empty and p.kind != p.KEYWORD_ONLY
            ]
            assert loose in ([], ["others"]), name
