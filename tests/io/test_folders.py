import h5py
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from rjax.io.arrays import open_arrays
from tests.io.checks import TABLE, WORDS, assert_holds

CUTS = {1: slice(0, 1), 2: slice(1, 4), 9: slice(4, 4), 10: slice(4, 5)}


def test_shards_of_any_format_are_joined_in_numeric_order(tmp_path):
    np.savez(tmp_path / "part_1.npz", h=TABLE[:1].astype(np.float16))
    half = {"h": TABLE[1:4].astype(jnp.bfloat16)}
    safetensors.numpy.save_file(half, tmp_path / "part_2.safetensors")
    np.savez(tmp_path / "part_9.npz", h=[])
    with h5py.File(tmp_path / "part_10.h5", "w") as file:
        file["h"] = TABLE[4:]
    (tmp_path / "index.json").write_text("{}")
    (tmp_path / "._part_1.npz").write_text("left by macOS")
    source = open_arrays(tmp_path)
    assert source.names == ["h"]
    assert_holds(source, "h", TABLE)
    assert len(source.versions(["h"])) == 4


@pytest.mark.parametrize(
    "pattern", ["{name}_{n}.npy", "part_{n}/{name}.npy", "{name}/{n}.npy", "{name}/part_{n}.npy"]
)
@pytest.mark.parametrize("names", [("h", "words"), ("blocks.1", "blocks.2")])
def test_numbered_npy_files_are_joined_however_they_are_filed(tmp_path, pattern, names):
    arrays = dict(zip(names, (TABLE, WORDS), strict=True))
    for name, array in arrays.items():
        for n, rows in CUTS.items():
            (path := tmp_path / pattern.format(name=name, n=n)).parent.mkdir(exist_ok=True)
            np.save(path, array[rows].tolist() if array is WORDS else array[rows])
    for name, array in arrays.items():
        assert_holds(open_arrays(tmp_path), name, array)


def test_npy_files_keep_their_own_names_whatever_lies_beside_them(tmp_path):
    for name, array in {"h": TABLE, "h_0": -TABLE, "h_1": TABLE + 1}.items():
        np.save(tmp_path / name, array)
    (tmp_path / "model.pt").write_text("not read")
    source = open_arrays(tmp_path)
    assert source.names == ["h", "h_0", "h_1"]
    assert_holds(source, "h", TABLE)
    assert_holds(source, "h_0", -TABLE)
    with pytest.raises(ValueError, match=r"beside \.npy files, no others are read"):
        source.header("weight")


@pytest.mark.parametrize(
    ("second", "arrays", "message"),
    [
        ("part_2", {"x": TABLE}, r"part_2\.npz has no array 'h', which part_1\.npz has"),
        ("part_2", {"x": TABLE[:, :2]}, r"\(5, 3, 4\), but x in .*part_2.* \(5, 2, 4\).*pad seq"),
        ("part_2", {"x": TABLE.astype(str)}, "cannot join text and numbers"),
        ("part_2", {"x": 3}, "single value"),
        ("part_2", {"x": TABLE[:4], "h": TABLE}, r"h in .*part_1\.npz has 4, but x has 5"),
        ("all", {"x": TABLE}, "may differ only in their numbers"),
        ("part_01", {"x": TABLE}, "have the same number"),
    ],
)
def test_shards_that_do_not_go_together_are_named(tmp_path, second, arrays, message):
    np.savez(tmp_path / "part_1.npz", x=TABLE, h=TABLE[:4])
    np.savez(tmp_path / second, **arrays)
    with pytest.raises(ValueError, match=message):
        list(map(open_arrays(tmp_path).header, "xh"))


def test_a_missing_shard_is_noticed_where_the_names_give_the_count(tmp_path):
    for number in (1, 3):
        np.savez(tmp_path / f"acts-0000{number}-of-00003.npz", h=TABLE)
    with pytest.raises(ValueError, match="only 2 of 3 shards"):
        open_arrays(tmp_path)
