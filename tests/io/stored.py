"""One result of every kind that `save` takes, and what a user can read from each.

`python -m tests.io.stored FOLDER` writes them with the rjax that is installed. Run it once for each
new format, and never again on a folder that exists.
"""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import rjax

ROWS = 24
WORDS = np.array(["one", "two", "three"])
STREAM = {"kernel": (rjax.Delta(3), rjax.Standardized(rjax.RBF()), rjax.Linear())}
STREAM["method"] = rjax.Nystrom(6)
PAIR = ("converged", "residual", "floor", "gaps", "blocks", "splits_tie")
VIEW = ("effective_dimension", "ridge", "relative_ridge", "resolved", "approximation_error", "rank")
DRIFT = ("variance_ratio", "sample_error", "poor_landmarks", "poor_scale", "new_columns")
EVIDENCE = [f"{p}{side}" for p in ("", "p_", "testable_") for side in ("encoder", "decoder")]


def laplace(a, b, params):
    return jnp.exp(-jnp.sum(jnp.abs(a - b)) / params["width"])


def rows():
    """x is labels, and h has an offset that float32 cannot hold."""
    step = np.arange(ROWS)
    x = np.stack([step % 3], 1)
    h = np.stack([np.cos(step**2.0) + x[:, 0], np.sin(3.0 * step)], 1)
    y = np.float32(np.tanh(h[:, :1]) + 0.3 * np.cos(7.0 * step)[:, None])
    return x, h + 1e6, y


def batch():
    step = np.arange(ROWS)
    given = {"weights": 1.0 + step % 2, "covariates": np.float32(np.sin(step))}
    return dict(zip("xhy", rows(), strict=True)) | given


def results():
    x, h, y = rows()
    extras = {name: batch()[name] for name in ("weights", "covariates")}
    mixed = rjax.Hamming(), rjax.Whitened(rjax.Matern(2.5)) + rjax.Linear(), rjax.Polynomial(2)
    own = rjax.Delta(), rjax.RBF(), rjax.Kernel(laplace, {"width": 2.0})
    finite = rjax.Delta(3), rjax.Linear(), rjax.Polynomial(2)
    dual = rjax.route(x, h, y, k=2, kernel=mixed, ridge=(0.1, rjax.Relative(0.1), None), **extras)
    state = rjax.stream.update(rjax.stream.init(**batch(), **STREAM), **batch())
    fourier = {"kernel": (rjax.Delta(3), rjax.RBF(), rjax.Matern(1.5)), "method": rjax.Fourier(4)}
    real = np.arange(6) < np.array([6, 4, 3, 6])[:, None]
    words, padded = (
        WORDS[x].reshape(4, 6),
        [v.reshape(4, 6, -1) * real[..., None] for v in (h - 1e6, y)],
    )
    grid = {"scales": [1.0, 2.0], "ridges": [None, 0.1]}
    return {
        "dual": dual,
        "summary": dual.summary,
        "own_kernel": rjax.route(x, h, y, k=(2, 1), kernel=own, method=rjax.Nystrom((3, 8, 6))),
        "no_ridge": rjax.route(x, h, y, k=2, kernel=finite, ridge=0, key=jax.random.key(3)),
        "cca": rjax.cca(h, y, k=2),
        "validation": rjax.validate(x, h, y, k=1, kernel=finite, permutations=19),
        "evaluation": rjax.evaluate(dual, x, h, y, permutations=19, **extras),
        "sweep": rjax.sweep(x, [h, h[:, :1]], y, k=1, method=rjax.Nystrom(6), **grid),
        "state": state,
        "fourier_state": rjax.stream.update(rjax.stream.init(x, h, y, **fourier), x, h, y),
        "streamed": rjax.stream.finalize(state, k=2),
        "pair_validation": rjax.validate(h, y, k=1, permutations=19),
        "pair_evaluation": rjax.evaluate(rjax.cca(h, y, k=1), h, y, permutations=19),
        "padded": rjax.route(words, *padded, k=1, kernel=(rjax.Delta(), *finite[1:])),
        "causal": rjax.causal.route(x, h - 1e6, jnp.sin, k=2, kernel=finite, cotangents=1),
        "fitted_kernel": rjax.route(x, h, y, k=1, kernel=[dual.kernels[v] for v in "xhy"]),
    } | findings()


def findings():
    """What `trace` and `rjax.causal` give."""
    x = np.cos(np.arange(128.0).reshape(64, 2) ** 2)
    model, fresh = (rjax.models.MLP(2, 1, widths=[3], rngs=nnx.Rngs(seed)) for seed in (0, 1))
    variables, algorithm = {"a": x[:, 0], "b": x[:, 1] > 0}, lambda a: a
    options = {"variables": variables, "algorithms": algorithm, "untrained": fresh, "k": 1}
    transformer = rjax.models.Transformer(2, 2, depth=1, width=4, rngs=nnx.Rngs(0))
    tokens, first = (x > 0) * 1, {"first": x[:, 0] > 0}
    pairs = {"variables": first, "against": 1 - tokens, "in_against": {"first": x[:, 0] <= 0}}
    return {
        "trace_with_circuit": rjax.trace(transformer, tokens, circuit=True, k=1, **pairs),
        "trace": rjax.trace(model, x, layers="hidden.0", against=-x, **options),
        "effects": rjax.causal.effects(variables, x, lambda h: h.sum(1)),
        "verdict": rjax.causal.interchange(variables, algorithm, x, lambda h: h.sum(1)),
        "ranking": rjax.contrast(model, x, -x, layers="hidden.0"),
    }


def readings(result):
    """Every documented field, and what the result goes on to compute, as nested lists."""
    x, h, y = rows()
    if type(result).__name__ in ("Trace", "Effects", "Interchange", "Ranking"):
        parts = [getattr(result, "circuit", None), *getattr(result, "maps", {}).values()]
        tables = [row for part in (result, *filter(None, parts)) for row in part.table()]
        return {str(number): row for number, row in enumerate(tables)}
    if hasattr(result, "state"):
        result = result.state
    if isinstance(result, rjax.stream.State):
        more = batch() if "Nystrom" in repr(result) else {"x": x, "h": h, "y": y}
        longer = rjax.stream.update(result, **more)
        return {"rows": result.rows, "twice": readings(rjax.stream.finalize(longer, k=2))}
    if hasattr(result, "p_values"):
        found = fields(result, ["correlations", "p_values", "testable", "fitted_rows", "repeats"])
        return found | ({"cca": readings(result.cca)} if "fitted_rows" in found else {})
    if getattr(getattr(result, "provenance", None), "padding", None):
        return {
            "advice": " ".join(result.advice())[:6],
            "scores": fields(result.scores(x=WORDS), "u"),
        }
    if getattr(result, "kind", None) == "causal":
        found = fields(result, ["sigma", "R", "tau", "noise"]) | fields(result.decoder, ["total"])
        return found | fields(result.scores(h=h[:3] - 1e6), ["w_tilde", "v"])
    if isinstance(result, rjax.Evaluation):
        found = fields(result, [*EVIDENCE, "fitted_rows", "held_out_rows"])
        return found | ({"routing": readings(result.routing)} if "fitted_rows" in found else {})
    found = fields(result, ["sigma", "R", "tau", "correlations", "converged", "scales"])
    found["method"] = repr(result.method)
    for name in filter(vars(result).get, ("encoder", "decoder", "pair")):
        found[name] = fields(getattr(result, name), PAIR)
    for view in filter(vars(result).get, "xhyab"):
        described = getattr(result, view)
        found[view] = fields(described, VIEW) | fields(described.drift, DRIFT)
        found[view]["form"] = described.form
    if isinstance(result, rjax.Sweep):
        found["last_cell"] = readings(result.cell(1, 1, 1))
    if isinstance(result, rjax.CCA):
        found["scores"] = fields(result.scores(a=h[:3], b=y[:3]), "ab")
    if isinstance(result, rjax.Routing):
        found["scores"] = fields(
            result.scores(x=x[:3], h=h[:3], y=y[:3]), ["u", "w", "w_tilde", "v"]
        )
        found["gram"] = np.asarray(result.kernels["h"](h[:2])).tolist()
        if result.h.drift is None and result.x.form != "features":
            found["observed"] = fields(rjax.observe(result, h, y**2, k=1), ["R", "tau"])
    return found


def fields(holder, names):
    present = (name for name in names if getattr(holder, name, None) is not None)
    return {name: np.asarray(getattr(holder, name)).tolist() for name in present}


def write(folder):
    folder.mkdir()
    for name, result in results().items():
        rjax.save(folder / f"{name}.safetensors", result)
    checkpoint = folder / "checkpoint.safetensors"
    rjax.route_stream([batch()], k=2, sample=batch(), checkpoint=checkpoint, **STREAM)
    found = {f.stem: readings(rjax.load(f, kernel=laplace)) for f in sorted(folder.iterdir())}
    (folder / "readings.json").write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
