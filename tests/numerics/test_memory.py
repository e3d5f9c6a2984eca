from types import SimpleNamespace

import psutil
import pytest

from rjax.numerics import memory

TOTAL, AVAILABLE = 90_000, 40_000


@pytest.fixture
def join(tmp_path, monkeypatch):
    """Puts the process in a made-up control group, on a made-up machine."""
    machine = SimpleNamespace(total=TOTAL, available=AVAILABLE)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)

    def write(membership, files):
        for name, text in (files | ({"own": membership} if membership else {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/job/step", {"job/memory.max": "1000", "job/step/memory.max": "max"}, 1000),
        ("0::/", {"memory.max": "2000\n"}, 2000),
        ("0::/", {"memory.max": "2000", "memory.high": "1500"}, 1500),
        ("5:cpu:/a\n4:memory:/b", {"memory/b/memory.limit_in_bytes": "3000"}, 3000),
        ("0::/", {"memory.max": str(2**62)}, None),
        (None, {}, None),
    ],
)
def test_a_control_group_limits_memory(join, membership, files, limit):
    join(membership, files)
    assert memory.host_bytes() == (limit or TOTAL)
    assert memory.free_bytes() == (limit or AVAILABLE)


CACHE = "anon 100\nfile 650\nshmem 200\nactive_file 150\ninactive_file 300\nslab_reclaimable 50"
OLD = {
    "memory/memory.limit_in_bytes": "1000",
    "memory/memory.usage_in_bytes": "800",
    "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 300\ntotal_active_file 100",
}
CROWDED_PARENT = {"memory.max": "5000", "memory.current": "4900", "job/memory.max": "1000"}


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/", {"memory.high": "1000", "memory.current": "800", "memory.stat": CACHE}, 700),
        ("0::/", {"memory.high": "1000", "memory.current": "1200"}, 0),
        ("0::/job", CROWDED_PARENT, 100),
        ("4:memory:/", OLD, 600),
    ],
)
def test_what_a_control_group_uses_is_not_free_but_its_cache_is(join, membership, files, free):
    join(membership, files)
    assert memory.free_bytes() == free


def devices(*stats):
    return [SimpleNamespace(memory_stats=lambda each=each: each) for each in stats]


def test_devices_have_what_is_not_in_use_but_a_cluster_agrees_on_their_size(join, monkeypatch):
    join(None, {})
    cards = devices(*({"bytes_limit": 1000, "bytes_in_use": used} for used in (100, 700)))
    assert memory.device_bytes(cards) == 300
    assert memory.device_bytes(devices(None, None)) == AVAILABLE // 2
    monkeypatch.setattr(memory.jax, "process_count", lambda: 2)
    assert memory.device_bytes(cards) == 1000
    assert memory.device_bytes(devices(None, None)) == TOTAL // 2
