"""DataFrames, text and tensors give what clean arrays give."""

import numpy as np
import pandas
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rjax
from rjax import calculus
from tests import systems
from tests.compare import assert_same_routing

X, H, Y = systems.network(90)
FRAME = pandas.DataFrame(H, columns=list("abcdef"))
SHUFFLED = FRAME[list("fbadce")]
CODES = np.digitize(X[:, 0], [-0.5, 0.5])
WORDS = np.array(["ant", "bee", "cat"])[CODES]
LINEAR = {"k": 2, "kernel": rjax.Linear()}


def test_columns_are_matched_by_name_wherever_new_rows_are_read(tmp_path):
    r = rjax.route(X, FRAME, Y, **LINEAR)
    rjax.save(tmp_path / "r", r)
    state = rjax.stream.init(X, FRAME, Y, kernel=rjax.Linear())
    readings = [
        lambda h: r.scores(h=h).w,
        lambda h: rjax.load(tmp_path / "r").scores(h=h).w,
        lambda h: r.kernels["h"](h),
        lambda h: rjax.evaluate(r, X, h, Y).encoder,
        lambda h: rjax.observe(r, h, X).R,
        lambda h: calculus.directions(r, h).encoder_patterns,
        lambda h: rjax.stats.pca(FRAME).scores(h),
        lambda h: rjax.route_stream([(X, FRAME, Y), (X, h, Y)], **LINEAR).R,
        lambda h: rjax.stream.finalize(rjax.stream.update(state, X, h, Y), k=2).scores(h=H).w,
        lambda h: rjax.stream.evaluate(r, [(X, h, Y)]).encoder,
        lambda y: rjax.compare(X, (H, FRAME), (H, y), **LINEAR).distance,
    ]
    for read in readings:
        assert_allclose(read(SHUFFLED), read(H), atol=1e-6)
    with pytest.raises(ValueError, match=r"h has the columns .*'z'.*fitted with 'a', 'b'"):
        r.scores(h=FRAME.rename(columns={"a": "z"}))


def test_boolean_and_nullable_columns_are_numbers():
    counts, flags = np.round(5 * H[:, 0]), H[:, 1] > 0
    frame = pandas.DataFrame(
        {"n": counts.astype(int), "flag": flags, "maybe": flags[::-1], "x": H[:, 2]}
    )
    frame = frame.astype({"n": "Int64", "maybe": "boolean", "x": "Float32"})
    plain = np.column_stack([counts, flags, flags[::-1], H[:, 2]])
    assert_same_routing(rjax.route(X, frame, Y, k=2), rjax.route(X, plain, Y, k=2), 1e-6, 1e-5)
    frame.loc[7, "n"] = pandas.NA
    with pytest.raises(ValueError, match="h has NaN or infinity in row 7"):
        rjax.route(X, frame, Y)


def test_tables_in_two_orders_are_refused():
    with pytest.raises(ValueError, match="b has the index of a in another order"):
        rjax.cca(FRAME, FRAME.sort_values("a")["b"])


@pytest.mark.parametrize("kernel", [rjax.Delta(), rjax.Delta(3), rjax.Hamming()], ids=repr)
@pytest.mark.parametrize(
    "text",
    [
        WORDS,
        WORDS.tolist(),
        WORDS.astype("S"),
        pandas.Series(WORDS),
        pandas.Series(WORDS, dtype="category"),
    ],
    ids=["array", "list", "bytes", "series", "category"],
)
def test_text_is_labels(text, kernel):
    options = {"k": 2, "kernel": (kernel, rjax.Linear(), rjax.Linear())}
    found, wanted = rjax.route(text, H, Y, **options), rjax.route(CODES, H, Y, **options)
    assert_array_equal(found.R, wanted.R)
    assert_allclose(found.scores(x=["cat", "bee"]).u, wanted.scores(x=[2, 1]).u, atol=1e-6)


def test_unseen_words_are_labels_of_their_own_also_in_a_stream_that_resumes(tmp_path):
    fitted = rjax.fit_kernel(WORDS, kernel=rjax.Delta())
    assert_array_equal(fitted(["ant", "dog", "elk"], ["dog", "ant"]), [[0, 1], [1, 0], [0, 0]])
    with pytest.raises(ValueError, match="holds numbers, but was fitted with text"):
        fitted(CODES)
    options = {"k": 2, "kernel": (rjax.Delta(), rjax.Linear(), rjax.Linear())}
    for _ in range(2):
        found = rjax.route_stream([(WORDS, H, Y)], checkpoint=tmp_path / "run", **options)
        assert_same_routing(found, rjax.route(CODES, H, Y, **options), 1e-3)


def test_covariates_may_mix_text_and_numbers():
    frame = pandas.DataFrame({"word": WORDS, "level": X[:, 1]})
    found = rjax.route(X, H, Y, covariates=frame, k=1)
    assert_same_routing(
        found, rjax.route(X, H, Y, covariates=np.c_[np.eye(3)[CODES], X[:, 1]], k=1)
    )
    with pytest.raises(ValueError, match="pass those of these 90 rows"):
        calculus.top_rows(found, x=X[::-1])


def test_tensors_serve_as_weights_groups_covariates_and_mask():
    torch = pytest.importorskip("torch")
    given = {
        "weights": 1.0 + CODES,
        "groups": np.arange(90) // 3,
        "covariates": X[:, 1],
        "mask": X[:, 2] < 1,
    }
    tensors = {n: torch.tensor(a, requires_grad=a.dtype.kind == "f") for n, a in given.items()}
    tensors["weights"] = tensors["weights"].bfloat16()
    found, wanted = (rjax.validate(X, H, Y, **LINEAR, **each) for each in (tensors, given))
    assert_array_equal(found.decoder, wanted.decoder)
