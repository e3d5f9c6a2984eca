"""Group labels of any type, as integers."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.numerics.checks import Valid, require_finite
from rjax.numerics.control import is_traced

# With fewer, the held-out half has too few orderings to reach p = 0.05 with room to spare.
FEWEST_GROUPS = 10


def group_codes(groups: Any, rows: int) -> tuple[Array | np.ndarray, int, Valid]:
    """A code for each row's group, an upper bound on the number of groups, and their validity."""
    if np.shape(groups) != (rows,):
        raise ValueError(f"groups must have shape ({rows},), not {np.shape(groups)}")
    if is_traced(groups):
        return jnp.asarray(groups), rows, require_finite("groups", jnp.asarray(groups))
    labels = np.asarray(groups)
    if (missing := np.flatnonzero(labels != labels)).size:
        raise ValueError(f"groups has NaN in row {missing[0]}")
    names, codes = np.unique(labels, return_inverse=True)
    return codes.astype(np.int32), len(names), True
