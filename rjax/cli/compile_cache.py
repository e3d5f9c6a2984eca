"""Compiled programs, kept from one run of the command to the next."""

import os
import warnings

import jax

_SHORTEST_SECONDS = "jax_persistent_cache_min_compile_time_secs"


def keep_compiled_programs() -> None:
    """JAX's own environment variables come first."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        jax.config.update("jax_compilation_cache_dir", os.path.join(caches, "rjax"))
        # JAX warns for each program and then compiles it, where the folder cannot be used.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    if _SHORTEST_SECONDS.upper() not in os.environ:
        jax.config.update(_SHORTEST_SECONDS, 0)  # the many quick programs add up
