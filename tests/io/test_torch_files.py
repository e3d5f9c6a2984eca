import os
import sys
import warnings
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest

from rjax.io.arrays import open_arrays
from tests.io.checks import TABLE, WORDS, assert_holds

torch = pytest.importorskip("torch")
TENSOR = torch.tensor(TABLE)


def repack(path, compression):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


@pytest.mark.parametrize("form", ["plain", "old", zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_nested_tensors_views_and_lists(tmp_path, form):
    saved = {
        "hidden": (TENSOR.bfloat16(), 2 * TENSOR.clone().requires_grad_()),
        "cache": {3: {"mlp.out": torch.nn.Parameter(TENSOR + 1)}, "none": None},
        "last": TENSOR[1:, -1],
        "turned": TENSOR.permute(2, 0, 1),
        "position": torch.arange(3).expand(5, 3),
        "mask": TENSOR > 9,
        "words": [[word, "."] for word in WORDS.tolist()],
        "ids": [4, 5, 6],
    }
    torch.save(saved, path := tmp_path / "a.pt", _use_new_zipfile_serialization=form != "old")
    if isinstance(form, int):
        repack(path, form)
    expected = {
        "hidden/0": TABLE.astype(jnp.bfloat16),
        "hidden/1": 2 * TABLE,
        "cache/3/mlp.out": TABLE + 1,
        "last": TABLE[1:, -1],
        "turned": TABLE.transpose(2, 0, 1),
        "position": np.tile(np.arange(3), (5, 1)),
        "mask": TABLE > 9,
        "words": np.stack([WORDS, ["."] * 5], 1),
        "ids": np.array([4, 5, 6]),
    }
    source = open_arrays(path)
    assert source.names == sorted(expected)
    for name, array in expected.items():
        assert_holds(source, name, array)


def test_opening_a_file_loads_none_of_its_tensors(tmp_path):
    torch.save({"h": TENSOR, "view": TENSOR[1]}, path := tmp_path / "a.pt")
    source = open_arrays(path)
    path.write_bytes(path.read_bytes().replace(TABLE.tobytes(), (-TABLE).tobytes()))
    assert_holds(source, "h", -TABLE)


def test_a_lone_tensor_has_the_name_of_its_file(tmp_path):
    torch.save(TENSOR, tmp_path / "x.pt")
    torch.save(TENSOR[:2], tmp_path / "h_2.pt")
    torch.save(TENSOR[2:], tmp_path / "h_10.pt")
    assert_holds(open_arrays(tmp_path / "x.pt"), "x", TABLE)
    for name in "xh":
        assert_holds(open_arrays(tmp_path), name, TABLE)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [["a"], ["b", "c"]], "lists of different lengths"),
        (lambda: ["a", None], "holds None"),
        (lambda: TENSOR.to(torch.float8_e4m3fn), "float8_e4m3fn, which rjax cannot read"),
        (lambda: torch.quantize_per_tensor(TENSOR, 1.0, 0, torch.qint8), "qint8"),
        (lambda: torch.nested.nested_tensor([TENSOR[0], TENSOR[1, :2]]), "nested tensor"),
        (lambda: TENSOR.to("meta"), "has no values"),
    ],
)
def test_an_entry_that_is_no_array_is_named_and_spares_the_others(tmp_path, make, message):
    with warnings.catch_warnings(action="ignore"):  # PyTorch's, about prototypes and deprecation
        torch.save({"bad": make(), "h": TENSOR}, tmp_path / "a.pt")
    source = open_arrays(tmp_path / "a.pt")
    assert_holds(source, "h", TABLE)
    with pytest.raises(ValueError, match=f"bad in .*{message}"):
        source.header("bad")


def test_a_sparse_tensor_is_read_as_a_dense_one(tmp_path):
    torch.save({"h": TENSOR.to_sparse()}, tmp_path / "a.pt")
    assert_holds(open_arrays(tmp_path / "a.pt"), "h", TABLE)


def test_code_is_never_run(tmp_path, monkeypatch):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    for value, needed in [(Maker(), "mkdir"), (TABLE, "numpy")]:
        torch.save({"h": TENSOR, "other": value}, tmp_path / "a.pt")
        with pytest.raises(ValueError, match=rf"a\.pt is a pickle that needs \S*{needed}"):
            open_arrays(tmp_path / "a.pt")
    assert os.listdir(tmp_path) == ["a.pt"]


def test_damage_and_a_missing_or_old_pytorch_are_named(tmp_path, monkeypatch):
    torch.save({"h": TENSOR}, path := tmp_path / "a.pt")
    for kept in (-99, 0):
        path.write_bytes(path.read_bytes()[:kept])
        with pytest.raises(ValueError, match=r"a\.pt: it is truncated"):
            open_arrays(path)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
    for module in (torch, None):
        monkeypatch.setitem(sys.modules, "torch", module)
        with pytest.raises(ValueError, match=r'pip install "torch>=2\.10"'):
            open_arrays(path)
