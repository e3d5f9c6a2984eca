import sys

import h5py
import numpy as np
import pytest

from rjax.io.arrays import open_arrays
from tests.io.checks import TABLE, WORDS, assert_holds


def test_groups_compression_and_strings(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("layers/0/out", data=TABLE, compression="gzip", chunks=(3, 2, 2))
        file.create_dataset("half", data=TABLE.astype(">f2"), compression="lzf", shuffle=True)
        file["mask"], file["step"] = TABLE > 9, 7
        file["words"], file["bytes"] = WORDS.tolist(), np.strings.encode(WORDS, "utf-8")
        file["last"] = h5py.SoftLink("/layers/0")
        file["broken"], file["loop"] = h5py.SoftLink("/gone"), h5py.SoftLink("loop")
        file["layers/0/root"] = file["/"]
    source = open_arrays(tmp_path / "a.h5")
    expected = {"layers/0/out": TABLE, "last/out": TABLE, "half": TABLE.astype(">f2")}
    expected |= {"mask": TABLE > 9, "words": WORDS, "bytes": WORDS}
    assert source.names == sorted([*expected, "step"])
    for name, array in expected.items():
        assert_holds(source, name, array)
    assert source.read("step") == 7
    with pytest.raises(ValueError, match="a group or list of 1, so name one, such as layers/0/out"):
        source.header("layers")


def test_no_other_file_is_read(tmp_path):
    other, raw = str(tmp_path / "other.h5"), tmp_path / "raw"
    with h5py.File(other, "w") as file:
        file["group/h"] = TABLE
    raw.write_bytes(TABLE.tobytes())
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["own"] = TABLE
        file["link"] = h5py.ExternalLink(other, "group")
        file["through"] = h5py.SoftLink("/link/h")
        file.create_dataset("stored", TABLE.shape, "f4", external=str(raw))
        layout = h5py.VirtualLayout(TABLE.shape, "f4")
        layout[:] = h5py.VirtualSource(other, "group/h", TABLE.shape)
        file.create_virtual_dataset("virtual", layout)
    source = open_arrays(tmp_path / "a.h5")
    assert source.names == ["link", "own", "stored", "through", "virtual"]
    assert_holds(source, "own", TABLE)
    for name in ("link", "through", "stored", "virtual"):
        with pytest.raises(ValueError, match=f"{name} in .* rjax reads no file but"):
            source.read(name)


def test_what_cannot_be_read_is_named(tmp_path, monkeypatch):
    with h5py.File(path := tmp_path / "a.hdf5", "w") as file:
        file["records"], file["empty"] = np.zeros(3, "f4,i4"), h5py.Empty("f4")
        file.create_dataset("ragged", (3,), h5py.vlen_dtype("i4"))
        file.create_dataset("packed", (3,), "f4", compression=400, allow_unknown_filter=True)
    for name in ("records", "empty", "ragged"):
        with pytest.raises(ValueError, match=f"{name} in .* no table of real numbers or text"):
            open_arrays(path).header(name)
    with pytest.raises(ValueError, match="filter 400, which h5py lacks"):
        open_arrays(path).header("packed")
    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(ValueError, match=r"a\.hdf5: it is truncated"):
        open_arrays(path)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ValueError, match="pip install h5py"):
        open_arrays(path)
