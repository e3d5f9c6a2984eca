import os
import sys
import warnings

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from rjax.cli import main


@pytest.fixture
def run(monkeypatch):
    """Starts the command around one small program, as if afresh, and counts the cache's hits."""
    events = []

    def listen(event, **_):
        events.append(event)

    def start():
        compilation_cache.reset_cache()
        events.clear()
        with warnings.catch_warnings():
            main.main()
        return events.count("/jax/compilation_cache/cache_hits")

    monkeypatch.setattr(main, "app", lambda prog_name: jax.jit(lambda a: a + 1)(1.0))
    monkeypatch.setattr(sys, "stdout", None)
    names = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
    before = {name: getattr(jax.config, name) for name in names}
    jax.monitoring.register_event_listener(listen)
    yield start
    jax.monitoring.unregister_event_listener(listen)
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def test_a_second_run_finds_what_the_first_compiled(run):
    assert (run(), run()) == (0, 1)
    assert os.listdir(os.environ["XDG_CACHE_HOME"]) == ["rjax"]


def test_a_cache_that_cannot_be_written_is_done_without(run, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert (run(), run()) == (0, 0)


def test_a_folder_given_to_jax_comes_first(run, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))  # as JAX does when it is imported
    assert (run(), run()) == (0, 1)
    assert os.listdir(tmp_path)
    assert not os.listdir(os.environ["XDG_CACHE_HOME"])
