import os
import sys
import warnings
from pathlib import Path

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from rjax.cli import compile_cache, main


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


@pytest.mark.parametrize("kept", [0, 100])
def test_a_damaged_entry_is_written_again_in_silence(run, capsys, kept):
    run()
    (entry,) = Path(os.environ["XDG_CACHE_HOME"], "rjax").iterdir()
    entry.write_bytes(entry.read_bytes()[:kept])
    assert (run(), run()) == (0, 1)
    assert not capsys.readouterr().err


def test_the_entries_used_longest_ago_go_when_the_cache_is_full(run, monkeypatch):
    run()
    (entry,) = (folder := Path(os.environ["XDG_CACHE_HOME"], "rjax")).iterdir()
    for name, used in {"a-cache": 2, "b-cache": 3, "c-cache": 1}.items():
        (folder / name).write_bytes(bytes(1000))
        os.utime(folder / name, (used, 0))
    monkeypatch.setattr(compile_cache, "MOST_BYTES", entry.stat().st_size + 1500)
    assert run() == 1
    assert set(os.listdir(folder)) == {entry.name, "b-cache"}
