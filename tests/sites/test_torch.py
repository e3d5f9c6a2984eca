import copy

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rjax
from rjax.models import capture, patch
from tests.causal import planted
from tests.causal.test_trace import VARIABLES, Stack, X, collections, figures

torch = pytest.importorskip("torch")
nn = torch.nn


def twin(weights):
    blocks = []
    for matrix, bias in weights:
        dense = nn.Linear(*matrix.shape)
        dense.load_state_dict(
            {"weight": torch.tensor(np.array(matrix).T), "bias": torch.tensor(np.array(bias))}
        )
        blocks.append(
            nn.Sequential(dense, nn.GELU("tanh") if len(bias) > 2 else nn.Identity(), nn.Dropout())
        )
    return nn.Sequential(*blocks)


def test_the_same_weights_in_flax_and_pytorch_give_the_same_trace():
    weights = planted.trained()[0][1]
    options = {"variables": VARIABLES, "algorithms": planted.ALGORITHMS, "refine": 3}
    fresh = planted.untrained(0)
    ours = rjax.trace(
        Stack().bind(collections(weights)), X, untrained=Stack().bind(collections(fresh)), **options
    )
    theirs = rjax.trace(twin(weights), torch.tensor(X), untrained=twin(fresh), **options)
    assert ours.verdict == theirs.verdict == "add first"
    assert_allclose(figures(theirs), figures(ours), atol=2e-3)
    assert_allclose(*(list(t.interchange.score.values()) for t in (ours, theirs)), atol=1e-3)
    for a, b in zip(ours.layers.values(), theirs.layers.values(), strict=True):
        assert_allclose(a.causal.tau, b.causal.tau, atol=1e-3)
        assert_allclose(a.observed.sigma, b.observed.sigma, atol=1e-3)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.norm = nn.GRU(3, 4, batch_first=True), nn.BatchNorm1d(5)
        self.twice, self.relu = nn.Linear(4, 4), nn.ReLU(inplace=True)

    def forward(self, x):
        return self.twice(self.relu(self.twice(self.norm(self.cell(x)[0]))))


SEQUENCES = X[:1000].reshape(200, 5, 3)


def test_tuples_calls_and_steps_in_place():
    model = Recurrent()
    found = capture(model, SEQUENCES)
    assert list(found) == ["output", "cell", "norm", "twice", "relu"]
    assert found["twice"][0].min() < 0
    assert torch.equal(found["twice"][1], found["output"])
    assert torch.equal(capture(model, SEQUENCES, layers=["cell[0]"])["cell[0]"], found["cell"][0])
    for replace in ({"twice[0]": 0}, {"twice": (0, None)}, {"relu": lambda h: 0 * h}):
        assert torch.allclose(patch(model, SEQUENCES, replace=replace), model.twice.bias)
    shift = torch.zeros(4, requires_grad=True)
    patch(model, SEQUENCES, replace={"twice[-1]": lambda h: h + shift}).sum().backward()
    assert shift.grad.tolist() == [1000] * 4
    batches = rjax.model_batches(model, [SEQUENCES[:9]] * 2, x=lambda x: x, h="cell", y="output")
    assert_allclose(list(batches)[1]["h"], found["cell"][0][:9].detach().reshape(45, 4), atol=1e-6)
    with pytest.raises(ValueError, match=r"called 2 times; pick one call, as 'twice\[0\]'"):
        rjax.trace(model, SEQUENCES, layers="twice")


def test_the_model_is_left_as_it_was_also_after_an_error():
    model = Recurrent()
    model.relu.eval()
    before = copy.deepcopy(model.state_dict())
    assert_allclose(
        rjax.trace(model, SEQUENCES, layers=["cell", "twice[0]"]).layers["cell"].used, 1, atol=1e-4
    )
    capture(model, SEQUENCES, eval_mode=False)
    with pytest.raises(
        ValueError, match=r"norm has shape \(200, 5, 4\), but its replacement has \(3,\)"
    ):
        patch(model, SEQUENCES, replace={"cell[1]": 0, "norm": np.ones(3)})
    with pytest.raises(ValueError, match="no activation 'cells'; it has cell, norm"):
        capture(model, SEQUENCES, layers=["norm", "cells"])
    assert [module.training for module in model.modules()] == [True] * 4 + [False]
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert all(torch.equal(before[name], own) for name, own in model.state_dict().items())
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_gives_nearly_the_same(dtype):
    model, options = twin(planted.trained()[0][1]), {"variables": VARIABLES, "layers": ["1", "2"]}
    full = rjax.trace(model, X, **options)
    with torch.no_grad():
        half = rjax.trace(model.to(dtype), X, **options)
    assert_allclose(figures(half), figures(full), atol=0.03)
    assert_allclose(half.layers["2"].causal.tau, full.layers["2"].causal.tau, atol=0.02)


def test_a_pytorch_function_is_a_downstream():
    (_, weights), options = planted.trained()[0], {"k": 2, "kernel": rjax.Linear()}
    h, rest = (each["before"] for each in planted.layers(weights, X))
    tensor, blocks = torch.tensor(np.array(h)), twin(weights).eval()[2:]
    theirs, ours = (rjax.causal.route(X, *own, **options) for own in ((tensor, blocks), (h, rest)))
    assert_allclose(theirs.tau, ours.tau, atol=1e-4)
    theirs, ours = (rjax.causal.effects(VARIABLES, *own) for own in ((tensor, blocks), (h, rest)))
    assert_allclose(theirs.used["s"], ours.used["s"], atol=1e-4)
    with pytest.raises(ValueError, match="PyTorch can differentiate"):
        rjax.causal.route(X, tensor, torch.no_grad()(blocks))


class Sharing(nn.Module):
    """Its first block may hand the last one a value on the side, as shared keys are handed on."""

    class Block(nn.Linear):
        calls = 0

        def forward(self, x, side):
            self.calls += 1
            side.append(x[:, :1])
            return torch.tanh(super().forward(x))

    def __init__(self, share):
        super().__init__()
        torch.manual_seed(0)
        self.share, self.blocks = share, nn.ModuleList(self.Block(3, 3) for _ in range(3))

    def forward(self, x):
        side = []
        for block in self.blocks:
            x = block(x, side)
        return x.sum(1) + self.share * sum(side[:1], torch.zeros(len(x), 1))[:, 0]


@pytest.mark.parametrize("share", [0, 1])
def test_a_swap_skips_the_blocks_before_it_only_if_that_changes_nothing(share):
    model, x = Sharing(share), np.float32(X[:400])
    found = rjax.contrast(model, x, -x, layers="blocks.*", checked=3)
    first, *_, last = (block.calls for block in model.blocks)
    assert last - first == (2 if share else 4)  # two checks, and then two swaps
    assert not any("forward" in vars(block) for block in model.blocks)
    with torch.no_grad():
        y, other = model(torch.tensor(x)), model(torch.tensor(-x))
        # The blocks carry all of the change but what goes by the side.
        carried = other - y + 2 * share * torch.tensor(x[:, 0])
        wanted = (torch.sign(other - y) * carried).sum() / (other - y).abs().sum()
    assert_allclose([own.swapped for own in found.values()], float(wanted), atol=1e-5)


def test_y_may_be_a_built_in_function():
    model = twin(planted.untrained(0))
    found = [rjax.trace(model, X, layers="0", y=y) for y in (torch.tanh, lambda y: y.tanh())]
    assert_allclose(*map(figures, found), atol=1e-6)


def test_ablating_a_mode_in_pytorch_is_as_in_jax():
    x = np.random.default_rng(0).normal(size=(300, 3)).astype(np.float32)
    weights = np.float32([[1, 0], [0.5, 2], [0, 0]])
    routing = rjax.route(x, x, np.tanh(x @ weights), k=2, kernel=rjax.Linear())
    rests = (
        (x, lambda h: jax.numpy.tanh(h @ weights)),
        (torch.tensor(x), lambda h: torch.tanh(h @ torch.tensor(weights))),
    )
    right, found = (rjax.calculus.ablate(routing, *rest, decoder=[0], draws=3) for rest in rests)
    assert 0.2 < right.modes < 0.8
    for name in ("modes", "isotropic", "whitened", "moved", "outputs"):
        assert_allclose(getattr(found, name), getattr(right, name), atol=1e-4)
