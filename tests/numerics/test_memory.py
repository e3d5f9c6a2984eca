import psutil
import pytest

from rjax.numerics import memory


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
