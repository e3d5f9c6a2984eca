"""GPT-2's indirect objects (Wang et al., 2022): the prompts, patching, and trained subspaces.

"When A and B went to the store, A gave a drink to" goes on with B.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import rjax

NAMES = (
    *("Mary", "John", "Tom", "James", "Dan", "Paul", "Mark", "Sam", "Anna", "Kate"),
    *("Alice", "Bob", "Sarah", "David", "Lisa", "Mike", "Emma", "Jack", "Laura", "Chris"),
)
PLACES, THINGS = ("store", "park", "school", "station"), ("drink", "book", "ring", "ball")
PAIRS = 32  # in each step of DAS


class Prompts(NamedTuple):
    """`names` are the two in their order, by their places in `NAMES`; `repeated` is 0 or 1."""

    tokens: np.ndarray
    flipped: np.ndarray
    names: np.ndarray
    repeated: np.ndarray
    ids: np.ndarray

    @property
    def answers(self) -> np.ndarray:
        return self.names[np.arange(len(self.names)), 1 - self.repeated]

    def difference(self, output: Any, rows: np.ndarray) -> Any:
        """The last logit of the answer, less that of the repeated name."""
        own, last = np.arange(len(rows)), output.logits[:, -1]
        return (
            last[own, self.ids[self.answers[rows]]]
            - last[own, self.ids[self.names[rows, self.repeated[rows]]]]
        )


def load(source: str) -> tuple[Any, Any]:
    model = AutoModelForCausalLM.from_pretrained(source).eval().requires_grad_(False)
    return model, AutoTokenizer.from_pretrained(source)


def untrained(model: Any, seed: int) -> Any:
    torch.manual_seed(seed)
    return type(model)(model.config).eval().requires_grad_(False)


def prompts(tokenizer: Any, count: int, seed: int) -> Prompts:
    """`flipped` has the other name repeated."""
    rng = np.random.default_rng(seed)
    names = np.array([rng.choice(len(NAMES), 2, replace=False) for _ in range(count)])
    repeated, scenes = rng.integers(2, size=count), rng.integers(4, size=(count, 2))

    def tokens(which: np.ndarray) -> np.ndarray:
        texts = [
            f"When {NAMES[pair[0]]} and {NAMES[pair[1]]} went to the {PLACES[place]}, "
            f"{NAMES[pair[own]]} gave a {THINGS[thing]} to"
            for pair, own, (place, thing) in zip(names, which, scenes, strict=True)
        ]
        return np.array(tokenizer(texts)["input_ids"])

    ids = np.ravel(tokenizer([f" {name}" for name in NAMES])["input_ids"])
    return Prompts(tokens(repeated), tokens(1 - repeated), names, repeated, ids)


def heads_of(model: Any) -> list[str]:
    places = itertools.product(range(model.config.n_layer), range(model.config.n_head))
    return [f"transformer.h.{block}.attn.heads.{head}" for block, head in places]


def ranked_heads(model: Any, given: Prompts, **options: Any) -> np.ndarray:
    """Each head's share of the change from the prompts to the flipped ones, from gradients."""
    found = rjax.contrast(
        model,
        given.tokens,
        given.flipped,
        y=given.difference,
        checked=0,
        options={"logits_to_keep": 1},
        **options,
    )
    return np.array([found[head].estimate for head in heads_of(model)])


def patched_heads(model: Any, given: Prompts) -> np.ndarray:
    """The same share, by patching each head in turn."""
    heads, rows = heads_of(model), np.arange(len(given.tokens))
    with torch.no_grad():
        other = rjax.models.capture(
            model, given.flipped, layers=[*heads, "output"], logits_to_keep=1
        )
        outputs = (
            rjax.models.patch(model, given.tokens, replace=replace, logits_to_keep=1)
            for replace in ({}, *({head: other[head]} for head in heads))
        )
        intact, *patched = (given.difference(output, rows).numpy() for output in outputs)
    change = given.difference(other["output"], rows).numpy() - intact
    return (np.array(patched) - intact) @ np.sign(change) / np.abs(change).sum()


class LastToken:
    """The last token's stream, and the rest of the model from there, with earlier tokens cached.

    Attributes:
        passes: How many sequences the rest has been run on, forwards or backwards.
    """

    def __init__(self, model: Any, given: Prompts, blocks: Sequence[int]) -> None:
        self._core, self._table, self.passes = model.transformer, model.lm_head.weight[given.ids], 0
        names, parts = [f"h.{block - 1}" for block in blocks], []
        for tokens in np.array_split(given.tokens, -(-len(given.tokens) // 64)):
            found = rjax.models.capture(
                self._core, tokens, layers=[*names, "output"], use_cache=True
            )
            cache = found.pop("output")[1].layers[min(blocks) :]
            keys = torch.stack([torch.stack([own.keys, own.values], 1) for own in cache], 1)
            parts.append([keys[..., :-1, :], *(stream[:, -1] for stream in found.values())])
        self._past, *streams = map(torch.cat, zip(*parts, strict=True))
        self.streams: dict[int, Any] = dict(zip(blocks, streams, strict=True))
        self._first = min(blocks)

    def rest(self, block: int) -> Callable[..., Any]:
        """From the stream before a block to the logits of the names."""

        def downstream(h: Any, rows: np.ndarray) -> Any:
            self.passes += len(rows) * (1 + h.requires_grad)
            cache, stream = DynamicCache(), h[:, None]
            for number in range(block, len(self._core.h)):
                keys, values = self._past[rows, number - self._first].unbind(1)
                cache.update(keys, values, number)
                stream = self._core.h[number](stream, cache)
            return self._core.ln_f(stream[:, 0]) @ self._table.T

        return downstream


class Variable(NamedTuple):
    """`answer` gives the name that follows, from the variable's values on some `rows`."""

    values: np.ndarray
    answer: Callable[..., np.ndarray]
    rank: int


def variables(given: Prompts) -> dict[str, Variable]:
    return {
        "repeated": Variable(given.repeated, lambda value, rows: given.names[rows, 1 - value], 1),
        "answer": Variable(given.answers, lambda value, rows: value, len(NAMES) - 1),
    }


def interchange(
    own: LastToken, control: LastToken | None, block: int, variable: Variable, **options: Any
) -> Any:
    return rjax.causal.interchange(
        {"value": variable.values},
        variable.answer,
        own.streams[block],
        own.rest(block),
        metric="logits",
        untrained=control and (control.streams[block], control.rest(block)),
        groups=np.arange(len(variable.values)),
        **options,
    )


def subspace_accuracy(own: LastToken, block: int, variable: Variable, swap: Callable) -> float:
    """Of `swap(h, h′)` on the second half of the prompts, where the variable changes the answer."""
    h, rows = own.streams[block], np.arange(len(variable.values) // 2, len(variable.values))
    hits = []
    for sources in (np.roll(rows, 1), np.roll(rows, 2)):
        with torch.no_grad():
            found = own.rest(block)(swap(h[rows], h[sources]), rows).argmax(1).numpy()
        before, wanted = (variable.answer(variable.values[each], rows) for each in (rows, sources))
        hits.append((found == wanted)[wanted != before])
    return float(np.concatenate(hits).mean())


def along(basis: Any) -> Callable:
    """The swap in the span of some orthonormal columns."""
    return lambda h, source: h + (source - h) @ basis @ basis.T


def das(
    own: LastToken, block: int, variable: Variable, steps: int, seed: int, swap: Any = None
) -> Callable:
    """Distributed alignment search (Geiger et al., 2024), on the first half of the prompts.

    `swap` is a module to train in the place of the plain rotated subspace.
    """
    h, rng = own.streams[block], np.random.default_rng(seed)
    torch.manual_seed(seed)
    free = torch.nn.Parameter(torch.randn(h.shape[1], variable.rank) / h.shape[1] ** 0.5)
    optimizer = torch.optim.Adam([free] if swap is None else swap.parameters(), 1e-2)
    swapped = swap or (lambda h, source: along(torch.linalg.qr(free)[0])(h, source))
    for _ in range(steps):
        rows, sources = rng.integers(len(h) // 2, size=(2, PAIRS))
        wanted = torch.tensor(variable.answer(variable.values[sources], rows))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(
            own.rest(block)(swapped(h[rows], h[sources]), rows), wanted
        ).backward()
        optimizer.step()
    return swapped


def accuracies(
    own: LastToken,
    control: LastToken,
    block: int,
    variable: Variable,
    refine: int,
    steps: int,
    seed: int,
) -> dict[str, Any]:
    """The accuracy of each way to find the variable's subspace, on other prompts."""
    fitted = np.arange(len(variable.values) // 2)
    h, rest, given = own.streams[block][fitted], own.rest(block), (own, block, variable)
    routing = rjax.causal.route(
        h, h, lambda h: rest(h, fitted), metric="logits", k=variable.rank, kernel=rjax.Linear()
    )
    read = np.asarray(rjax.calculus.directions(routing, h).decoder)
    write = np.linalg.lstsq((h - h.mean(0)).numpy() @ read, (h - h.mean(0)).numpy())[0]
    by_modes, components = torch.tensor(read @ write), torch.linalg.svd(h - h.mean(0), False)[2]
    closed, refined = (
        interchange(own, control, block, variable, refine=count, key=jax.random.key(seed))
        for count in (0, refine)
    )
    return {
        "pca": subspace_accuracy(*given, along(components[: variable.rank].T)),
        "modes": subspace_accuracy(*given, lambda h, source: h + (source - h) @ by_modes),
        "closed": closed.accuracy["value"],
        "refined": refined.accuracy["value"],
        "das": subspace_accuracy(*given, das(*given, steps, seed)),
        "scores": [refined.score["value"], refined.untrained["value"]],
    }
