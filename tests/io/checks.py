"""What the tests of every format of arrays share."""

import numpy as np
from numpy.testing import assert_array_equal

TABLE = np.arange(60, dtype=np.float32).reshape(5, 3, 4)
WORDS = np.array(["a", " naïve", "日本", "", "the end"])


def assert_holds(source, name, expected):
    """The header, the whole array and its blocks, with one axis of rows and with all but one."""
    assert source.header(name) == (expected.shape, expected.dtype)
    assert_array_equal(source.read(name), expected, strict=True)
    for rows in {len(expected), expected.size // expected.shape[-1] if expected.ndim > 1 else 1}:
        table = expected.reshape(rows, -1)
        for start, block in zip(range(0, rows, 2), source.blocks(name, rows, 2), strict=True):
            assert_array_equal(block, table[start : start + 2], strict=True)
