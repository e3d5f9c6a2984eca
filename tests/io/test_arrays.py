import zipfile

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

from rjax.io import layouts
from rjax.io.arrays import open_arrays
from tests.io.checks import TABLE, WORDS, assert_holds

ARRAY = np.arange(24, dtype=np.float32).reshape(6, 4)


def test_every_container_gives_the_same_array(tmp_path):
    np.savez(tmp_path / "plain.npz", h=ARRAY)
    np.savez_compressed(tmp_path / "packed.npz", h=np.asfortranarray(ARRAY.astype(">f8")))
    (tmp_path / "packed.npz").rename(tmp_path / "PACKED.NPZ")
    safetensors.numpy.save_file({"h": ARRAY.astype(jnp.bfloat16)}, tmp_path / "half.safetensors")
    (tmp_path / "folder").mkdir()
    np.save(tmp_path / "folder" / "h.npy", ARRAY)
    (tmp_path / "folder" / "._h.npy").write_bytes(b"left by macOS")
    for name in ("plain.npz", "PACKED.NPZ", "half.safetensors", "folder"):
        source = open_arrays(tmp_path / name)
        assert source.names == ["h"]
        assert source.header("h").shape == (6, 4)
        assert source.header("h").nbytes == source.read("h").nbytes
        assert_array_equal(source.read("h").astype(np.float32), ARRAY)


def test_an_array_of_objects_is_refused_and_spares_the_others(tmp_path):
    np.savez(
        tmp_path / "a.npz", h=ARRAY, text=np.array(["a", None]), half=ARRAY.astype(jnp.bfloat16)
    )
    source = open_arrays(tmp_path / "a.npz")
    assert_array_equal(source.read("h"), ARRAY)
    with pytest.raises(ValueError, match="text holds pickled"):
        source.read("text")
    with pytest.raises(ValueError, match="bfloat16"):
        source.read("half")


def test_damage_is_named(tmp_path):
    np.save(tmp_path / "h.npy", ARRAY)
    (tmp_path / "h.npy").write_bytes((tmp_path / "h.npy").read_bytes()[:-8])
    with pytest.raises(ValueError, match=r"cannot read h in .*truncated"):
        open_arrays(tmp_path).read("h")

    np.savez(tmp_path / "a.npz", h=ARRAY)
    whole = (tmp_path / "a.npz").read_bytes()
    (tmp_path / "a.npz").write_bytes(whole.replace(ARRAY.tobytes(), (ARRAY + 1).tobytes()))
    with pytest.raises(ValueError, match="CRC"):
        open_arrays(tmp_path / "a.npz").read("h")

    with zipfile.ZipFile(tmp_path / "renamed.npz", "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    with pytest.raises(ValueError, match="holds no arrays"):
        open_arrays(tmp_path / "renamed.npz")


def test_blocks_are_the_rows_in_every_container(tmp_path):
    table = np.arange(60).reshape(2, 5, 6)
    arrays = {kind: table.astype(kind) for kind in ("float16", "int64", "uint8", "bool")}
    np.savez(tmp_path / "plain.npz", **arrays)
    np.savez_compressed(tmp_path / "packed.npz", **arrays)
    np.save(tmp_path / "swapped.npy", table.astype(">f8"))
    safetensors.numpy.save_file(
        arrays | {"half": table.astype(jnp.bfloat16)}, tmp_path / "a.safetensors"
    )
    for file in ("plain.npz", "packed.npz", "a.safetensors", ""):
        source = open_arrays(tmp_path / file)
        for name in source.names:
            blocks, whole = list(source.blocks(name, 10, 4)), source.read(name).reshape(10, 6)
            assert [(len(b), b.dtype) for b in blocks] == [(n, whole.dtype) for n in (4, 4, 2)]
            assert_array_equal(np.vstack(blocks), whole)

    (tmp_path / "swapped.npy").write_bytes((tmp_path / "swapped.npy").read_bytes()[:-48])
    with pytest.raises(ValueError, match=r"cannot read swapped in .*truncated"):
        list(open_arrays(tmp_path).blocks("swapped", 10, 4))


@pytest.mark.parametrize("skip", [0, 2**16])
def test_arrays_saved_by_columns_are_read_by_rows(tmp_path, monkeypatch, skip):
    monkeypatch.setattr(layouts, "SLAB_BYTES", 150)
    monkeypatch.setattr(layouts, "_SKIP_BYTES", skip)
    arrays = {"h": TABLE, "flat": TABLE[:, 0], "words": np.stack([WORDS, WORDS[::-1]], 1)}
    np.savez_compressed(tmp_path / "a.npz", **{n: np.asfortranarray(a) for n, a in arrays.items()})
    for name, array in arrays.items():
        np.save(tmp_path / name, np.asfortranarray(array))
        assert_holds(open_arrays(tmp_path), name, array)
        assert_holds(open_arrays(tmp_path / "a.npz"), name, array)


def append(path, *parts):
    with path.open("wb") as file:
        for part in parts:
            file.write(part) if isinstance(part, bytes) else np.save(file, part)
    return open_arrays(path.parent)


def test_a_file_that_was_appended_to_is_read_whole(tmp_path):
    parts = TABLE[:1], np.asfortranarray(TABLE[1:4]), TABLE[4:]
    assert_holds(append(tmp_path / "h.npy", *parts), "h", TABLE)
    assert_holds(append(tmp_path / "t.npy", ["a"], WORDS[1:]), "t", WORDS)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ((TABLE, TABLE.tobytes()), "240 bytes more than its header"),
        ((TABLE, TABLE[:, :2]), r"appended array 2 of h .* has \(5, 2, 4\)"),
        ((TABLE[0, 0], TABLE[0, 1]), "a row each or a batch each"),
        ((TABLE, b"\x93NUMPY\x01"), "truncated"),
    ],
)
def test_appended_parts_that_make_no_one_array_are_refused(tmp_path, parts, message):
    with pytest.raises(ValueError, match=message):
        append(tmp_path / "h.npy", *parts).header("h")


def test_damage_far_into_a_member_is_found_by_its_checksum(tmp_path):
    np.savez(tmp_path / "a.npz", h=np.arange(10_000))
    whole = (tmp_path / "a.npz").read_bytes()
    (tmp_path / "a.npz").write_bytes(whole.replace(np.int64(9000).tobytes(), bytes(8)))
    with pytest.raises(ValueError, match="CRC"):
        list(open_arrays(tmp_path / "a.npz").blocks("h", 10_000, 4096))


@pytest.mark.parametrize(
    ("old", "new"), [(b"[6,4]", b"[7,4]"), (b"[0,96]", b"[4,96]"), (b"shape", b"shame")]
)
def test_a_safetensors_header_must_fit_its_data(tmp_path, old, new):
    (tmp_path / "a.safetensors").write_bytes(safetensors.numpy.save({"h": ARRAY}).replace(old, new))
    with pytest.raises(ValueError, match=r"a\.safetensors: it is truncated, damaged"):
        open_arrays(tmp_path / "a.safetensors").header("h")
