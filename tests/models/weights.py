"""Networks with weights from NumPy, since JAX compiles a program to draw each shape."""

import jax
import numpy as np
from flax import nnx


def built(kind, *sizes, dtype=np.float32, **options):
    """A network whose every parameter, biases included, is random."""
    model = nnx.eval_shape(lambda: kind(*sizes, rngs=nnx.Rngs(0), **options))
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda leaf: jax.device_put((rng.normal(size=leaf.shape) / 3).astype(dtype)), model
    )
