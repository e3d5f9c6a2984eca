import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

from rjax.numerics import host, memory


@pytest.mark.parametrize("shape", [(1, 3), (40_001, 3), (5, 40_000)])
@pytest.mark.parametrize("order", "CF")
def test_column_extremes(shape, order):
    array = np.asarray(np.random.default_rng(0).normal(size=shape), order=order)
    array[-1, 0], array[0, 1], array[len(array) // 2, 2] = 9, -9, np.nan
    assert_array_equal(host.column_extremes(array), [array.min(0), array.max(0)])


def test_the_device_never_shares_memory_with_the_caller():
    array = host._aligned((64, 16), np.dtype("float32"))
    array[:] = 1
    rows = host.to_device(array, array.dtype).block_until_ready()
    array[:] = 2
    assert_array_equal(rows, np.ones((64, 16)))


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/job/step", {"job/memory.max": "1000", "job/step/memory.max": "max"}, 1000),
        ("0::/", {"memory.max": "2000\n"}, 2000),
        ("5:cpu:/a\n4:memory:/b", {"memory/b/memory.limit_in_bytes": "3000"}, 3000),
        ("0::/", {"memory.max": str(2**62)}, None),
        (None, {}, None),
    ],
)
def test_a_control_group_limits_memory(tmp_path, membership, files, limit):
    for name, text in (files | ({"own": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    found = memory.host_bytes(tmp_path / "own", tmp_path)
    assert found == (limit or psutil.virtual_memory().total)
