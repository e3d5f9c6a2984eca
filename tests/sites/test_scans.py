"""`capture` and `patch` inside scans, vmaps and conds, against the same loops in NumPy.

Every block multiplies by its own factors, and is followed by a tanh.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose

from rjax.models import GRU, Tap, capture, patch
from tests.models.weights import built

rng = np.random.default_rng(0)
X, FACTORS, NEW = (rng.normal(size=shape).astype("f4") for shape in ((3, 2), (3, 2), (3, 3, 2)))
CARRY = {"in_axes": (nnx.Carry, 0), "out_axes": nnx.Carry}


def unrolled(change=lambda step, h: h, order=(0, 1, 2), factors=FACTORS, x=X):
    """The output and the blocks' activations, with `change` applied to each."""
    found = {}
    for step in order:
        found[step] = change(step, x * factors[step]) + np.zeros_like(x)
        x = np.tanh(found[step])
    return x, np.stack([found[step] for step in sorted(found)])


def close(found, wanted):
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6, strict=False), found, wanted)
    assert jax.tree.map(np.shape, found) == jax.tree.map(np.shape, wanted)


class Scale(nnx.Module):
    def __init__(self, factors):
        self.factors = nnx.Param(jnp.asarray(factors))

    def __call__(self, x):
        return x * self.factors[...]


class Model(nnx.Module):
    def __init__(self, body, factors=FACTORS):
        self.blocks, self.body = Scale(factors), body

    def __call__(self, *inputs):
        return self.body(self.blocks, *inputs)


def step(x, block):
    return jnp.tanh(block(x))


def scanned(blocks, x, body=step, reverse=False):
    return nnx.scan(body, **CARRY, reverse=reverse)(x, blocks)


class LinenScale(linen.Module):
    @linen.compact
    def __call__(self, x):
        return x * self.param("factors", linen.initializers.ones, (2,))


class Constant(linen.Module):
    def __call__(self):
        return jnp.float32(1)


class Layer(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        h = LinenScale(name="block")(x) * Constant(name="constant")()
        self.sow("intermediates", "doubled", 2 * h)
        return jnp.tanh(h), None


class Stack(linen.Module):
    layer: type = Layer

    @linen.compact
    def __call__(self, x):
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 3}
        return linen.scan(self.layer, **options)(name="stack")(x, None)[0]


STACK = {"variables": {"params": {"stack": {"block": {"factors": FACTORS}}}}}
SCANS = {
    "nnx": (Model(scanned), "blocks", {}),
    "reversed": (Model(lambda blocks, x: scanned(blocks, x, reverse=True)), "blocks", {}),
    "remat": (Model(lambda blocks, x: scanned(blocks, x, nnx.remat(step))), "blocks", {}),
    "lax": (Model(lambda b, x: jax.lax.scan(lambda *a: (step(*a), None), x, b)[0]), "blocks", {}),
    "linen": (Stack(), "stack.block", STACK),
}


@pytest.mark.parametrize("kind", SCANS)
def test_a_scan_is_read_and_patched_like_the_loop(kind):
    model, name, given = SCANS[kind]
    order = (2, 1, 0) if kind == "reversed" else (0, 1, 2)
    found = capture(model, X, layers=["output", name, f"{name}[0]"], **given)
    output, stack = unrolled(order=order)
    close(list(found.values()), [output, stack, stack[0]])

    # There are as many steps as rows, so that taking one axis for the other would not raise.
    cases = [
        (name, NEW, lambda i, h: NEW[i]),
        (name, tuple(NEW), lambda i, h: NEW[i]),
        (name, (None, lambda h: 2 * h, 0.5), lambda i, h: (h, 2 * h, 0.5)[i]),
        (f"{name}[-1]", NEW[0], lambda i, h: NEW[0] if i == 2 else h),
    ]
    cases += [(name, NEW[0], lambda i, h: NEW[0]), (name, abs, lambda i, h: abs(h))] * (
        kind == "nnx"
    )
    patched = jax.jit(
        lambda x: [
            list(capture(model, x, layers=["output", name], replace={key: new}, **given).values())
            for key, new, _ in cases
        ]
    )
    close(patched(X), [list(unrolled(change, order)) for *_, change in cases])


def test_gradients_reach_the_replacement_of_one_step_and_the_weights():
    def through_patch(model, new):
        return patch(model, X, replace={"blocks[1]": lambda h: h * new}).sum()

    def by_hand(factors, new):
        return jnp.tanh(jnp.tanh(jnp.tanh(X * factors[0]) * factors[1] * new) * factors[2]).sum()

    @jax.jit
    def both(model, new):
        return jax.grad(through_patch, (0, 1))(model, new), jax.grad(by_hand, (0, 1))(FACTORS, new)

    close(*map(jax.tree.leaves, both(SCANS["remat"][0], NEW[0])))


def test_nested_scans():
    factors = rng.normal(size=(2, 3, 2)).astype("f4")
    model = Model(lambda b, x: scanned(b, x, lambda x, b: scanned(b, x, reverse=True)), factors)
    loop = {"order": (2, 1, 0, 5, 4, 3), "factors": factors.reshape(6, 2)}
    cases = [
        ({}, lambda i, h: h),
        ({"blocks[1][2]": 0}, lambda i, h: h * (i != 5)),
        ({"blocks": (NEW, None)}, lambda i, h: NEW[i] if i < 3 else h),
    ]
    found = jax.jit(lambda x: [capture(model, x, replace=new) for new, _ in cases])(X)
    for one, (_, change) in zip(found, cases, strict=True):
        output, stack = unrolled(change, **loop)
        close(one, {"output": output, "blocks": stack.reshape(2, 3, 3, 2)})


def test_a_block_that_each_step_calls_twice():
    model = Model(lambda blocks, x: scanned(blocks, x, lambda x, b: step(step(x, b), b)))
    found = capture(model, X, replace={"blocks[1][0]": NEW[0]})
    output, stack = unrolled(lambda i, h: NEW[0] if i == 1 else h, range(6), FACTORS.repeat(2, 0))
    close(found, {"output": output, "blocks": (stack[::2], stack[1::2])})
    close(patch(model, -X, replace={"blocks": found["blocks"]}), output)


@pytest.mark.parametrize("layer", [Layer, linen.remat(Layer)])
def test_a_linen_scan_gives_its_pairs_its_sown_values_and_its_constants(layer):
    @jax.jit
    def run(x):
        found = capture(Stack(layer), x, **STACK)
        carry = capture(Stack(layer), x, layers=["stack[1][0]"], **STACK)["stack[1][0]"]
        return found, carry, patch(Stack(layer), -x, replace={"stack": found["stack"]}, **STACK)

    output, stack = unrolled()
    wanted = {"output": output, "stack": (np.tanh(stack), None), "stack.block": stack}
    wanted |= {"stack.doubled": 2 * stack, "stack.constant": np.ones(3)}
    close(run(X), (wanted, np.tanh(stack[1]), output))


def test_the_cell_that_an_rnn_carries():
    model = nnx.Sequential(nnx.RNN(built(nnx.SimpleCell, 2, 2)))
    cell = model.layers[0].cell
    states = jax.jit(lambda: patch(model, X[None], replace={"layers.0.cell[1][0]": 0}))()[0]
    driven = X @ np.asarray(cell.dense_i.kernel[...]) + np.asarray(cell.dense_i.bias[...])
    second = np.tanh(driven[1] + np.tanh(driven[0]) @ np.asarray(cell.dense_h.kernel[...]))
    close(states, np.stack([np.tanh(driven[0]), second, np.tanh(driven[2])]))


def test_a_patched_state_of_the_gru_is_carried_on():
    model = built(GRU, 3, width=2)

    @jax.jit
    def run(model, source, target):
        state = capture(model, source, layers=["hidden.0.state[2]"])
        return model(source), model(target), patch(model, target, replace=state)

    source, target, patched = map(np.asarray, run(model, np.array([0, 1, 2]), np.array([2, 0, 2])))
    close(patched, np.r_[target[:2], source[2:]])


@pytest.mark.parametrize("axes", [(0, None), (None, 0)], ids=["ensemble", "rows"])
def test_vmap(axes):
    factors = FACTORS if axes[0] == 0 else FACTORS[0]
    model = Model(nnx.vmap(lambda block, x: step(x, block), in_axes=axes), factors)
    plain = X * (factors[:, None] if axes[0] == 0 else factors)
    replace = {"blocks[1]": lambda h: h - h.mean()}
    found = jax.jit(lambda x: (capture(model, x), patch(model, x, replace=replace)))(X)
    changed = np.stack([plain[0], plain[1] - plain[1].mean(), plain[2]])
    close(found, ({"blocks": plain, "output": np.tanh(plain)}, np.tanh(changed)))


def test_steps_come_before_the_members_of_a_vmap():
    model = Model(nnx.vmap(lambda blocks, x: scanned(blocks, x), in_axes=(None, 0)))
    found = jax.jit(lambda x: capture(model, x, replace={"blocks[1]": NEW[0]}))(X)
    close([found["output"], found["blocks"]], [*unrolled(lambda i, h: NEW[0] if i == 1 else h)])


class Branches(linen.Module):
    def setup(self):
        self.both, self.one = LinenScale(), LinenScale()

    def __call__(self, x, choice):
        return linen.cond(choice, lambda m: m.one(m.both(x)), lambda m: m.both(-x), self)


def test_cond():
    model, both = Branches(), X * FACTORS[0]
    given = {"variables": {"params": {"both": {"factors": FACTORS[0]}, "one": {"factors": X[0]}}}}
    close(
        capture(model, X, True, **given), {"output": both * X[0], "both": both, "one": both * X[0]}
    )
    close(capture(model, X, False, **given), {"output": -both, "both": -both})
    with pytest.raises(ValueError, match="'one' was not reached: the model did not call it"):
        capture(model, X, False, layers=["one"], **given)

    traced = jax.jit(
        lambda c: capture(model, X, c, layers=["both", "output"], replace={"one": 1}, **given)
    )
    close(traced(True), {"both": both, "output": np.ones_like(X)})
    close(traced(False), {"both": -both, "output": -both})
    with pytest.raises(ValueError, match=r"'one' was not reached: .* only some branches"):
        jax.eval_shape(lambda c: capture(model, X, c, layers=["one"], **given), True)
    with pytest.warns(UserWarning, match="leaves out 'one'"):
        assert "one" not in jax.eval_shape(lambda c: capture(model, X, c, **given), True)


def test_a_while_loop_is_named_and_takes_one_replacement_for_all_steps():
    def loop(block, x):
        return jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, block(c[1])), (0, x))[1]

    model = Model(loop, FACTORS[0])
    close(patch(model, X, replace={"blocks": lambda h: -h}), -X * FACTORS[0] ** 3)
    with pytest.raises(ValueError, match=r"'blocks' was not reached: .*'while'"):
        capture(model, X, layers=["blocks"])
    with pytest.raises(ValueError, match=r"one by one: .*'while'"):
        patch(model, X, replace={"blocks": NEW})


def test_a_model_that_branches_on_values_keeps_what_is_outside_its_scan():
    model = nnx.Sequential(Model(scanned), lambda x: x if x[0, 0] > 9 else -x, Tap())
    with pytest.warns(UserWarning, match=r"leaves out 'layers.0.blocks'.*under jax.jit"):
        close(capture(model, X)["layers.2"], -unrolled()[0])


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        ({"blocks": tuple(NEW[:2])}, "blocks has 3 steps, but 2 replacements"),
        ({"blocks": NEW[:2]}, r"shape \(3, 3, 2\), but its replacement has \(2, 3, 2\)"),
        ({"blocks[3]": 0}, "out of range: there are 3 steps"),
        ({"blocks[0][0]": 0}, "an index too many"),
        ({"blocks": lambda h: None}, "returned None"),
        ({"blocks": None}, "not None"),
    ],
)
def test_bad_replacements(replace, message):
    with pytest.raises(ValueError, match=message):
        patch(Model(scanned), X, replace=replace)
