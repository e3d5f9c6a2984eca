"""Computations that run on one device and on many, and the comparison of their results."""

import os

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_max_ulp

import rjax
from tests import systems

# More than the subsample holds, and on four devices two batches each, which overlap.
ROWS = 8 * 2053


def data():
    """Sorted rows with an offset, so that the devices' means differ. Two have no weight at all."""
    x, h, y = systems.network(ROWS, widths=(3, 24, 2))
    order, rng = np.argsort(x[:, 0]), np.random.default_rng(1)
    weights = rng.exponential(size=ROWS) * (np.arange(ROWS) > ROWS // 4)
    position = (np.arange(ROWS) // 5000).astype(np.int32)
    return x[order], h[order] + 3, y[order], weights.astype(np.float32), position


def spread(arrays, mesh, *spec):
    """Each process hands over only its own rows."""
    sharding = NamedSharding(mesh, PartitionSpec(*spec))
    return [jax.make_array_from_callback(a.shape, sharding, a.__getitem__) for a in arrays]


def route(x, h, y, weights, position):
    kernel = rjax.Linear(), rjax.Standardized(rjax.RBF()), rjax.Linear()
    options = {"method": rjax.Nystrom(32), "weights": weights, "covariates": position}
    return rjax.route(x, h, y, k=2, kernel=kernel, **options)


def described(r):
    assert r.converged
    return {
        "sigma": r.sigma,
        "tau": r.tau,
        "R": r.R,
        "ridge": r.h.ridge,
        "bandwidth": r.kernels["h"].bandwidth,
        "landmarks": r.readouts["w"].basis.anchors,
        "fingerprint": r.provenance.fingerprint,
    }


def assert_same_routing(found, wanted):
    # Landmarks are means of rows, so only their last bit may depend on the order of a sum.
    assert_array_max_ulp(np.asarray(found["landmarks"]), wanted["landmarks"], 2)
    for name in ("sigma", "tau", "R"):
        assert_allclose(found[name], wanted[name], rtol=0, atol=1e-4, err_msg=name)
    for name in ("ridge", "bandwidth", "fingerprint"):
        assert_allclose(found[name], wanted[name], rtol=1e-5, atol=1e-5, err_msg=name)


@jax.jit
def gradient(x, h, weights):
    def strength(x, h, weights, scale):
        options = {"kernel": (rjax.Linear(), rjax.RBF(scale=scale)), "method": rjax.Nystrom(32)}
        return rjax.cca(x, h, k=2, weights=weights, **options).correlations.sum()

    return jax.grad(strength, (0, 1, 2, 3))(x, h, weights, 0.5)


def assert_same_gradient(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        assert np.abs(theirs).max() > 0
        for shard in ours.addressable_shards:
            assert_allclose(shard.data, theirs[shard.index], atol=1e-3 * np.abs(theirs).max())


def train(**options):
    """Batch statistics and dropout both depend on the whole batch."""
    from tests.models.test_training import fit, leaves

    run = fit(optimizer=optax.sgd(0.05, momentum=0.5), **{"steps": 20} | options)
    return [run.history["loss"], *leaves(run.at(seed=4))]


def assert_same_training(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        assert_allclose(ours, theirs, atol=1e-5)


def on_one_device():
    x, h, _, weights, _ = arrays = data()
    r = route(*arrays)
    results = {"route": described(r), "scores": {"w": r.scores(h=h).w}}
    results |= {
        "gradient": dict(enumerate(gradient(x, h, weights))),
        "train": dict(enumerate(train())),
    }
    return {f"{job}/{name}": a for job, parts in results.items() for name, a in parts.items()}


def expected():
    """The results of one device, which the parent process has left for its children."""
    results = {}
    with np.load(os.environ["ONE_DEVICE_RESULTS"]) as file:
        for name in file.files:
            job, part = name.split("/")
            results.setdefault(job, {})[part] = file[name]
    lists = {job: list(results[job].values()) for job in ("gradient", "train")}
    return results | lists
