"""The first pass of a trace: gradients on the fitted sequences, and each site's two routings."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rjax.causal.experiment import Experiment, varying
from rjax.causal.probes import Probes, leading_components, projection_on
from rjax.inputs.arguments import compute_dtype
from rjax.inputs.batches import join, length, select
from rjax.kernels.dot import Linear
from rjax.kernels.wrappers import Standardized
from rjax.numerics import backend, memory
from rjax.numerics.devices import Tensor, beside, kept_where, library_of, product, to_host
from rjax.routing import stream
from rjax.routing.diagnostics import unannounced
from rjax.routing.linear import PAIRS, LinearTotals, as_matrix, is_linear, linear_routings
from rjax.routing.metric import Metric, below_top, by_row, sketched
from rjax.routing.options import Options
from rjax.routing.results import Routing, Scores
from rjax.sites.edits import Subspace
from rjax.sites.model import Part, Run
from rjax.sites.positions import Window, at_columns
from rjax.sites.totals import Totals
from rjax.workflows.tracing.input_view import View

_WIDEST_Y = 256  # for the observed decoder; a wider Y is folded to this many columns
_LOWEST_LOGIT = np.float32(-50)
SOLVER_SQUARES = 16  # of a layer's width, in float32, that solving it holds at once


class FitOptions(NamedTuple):
    """How a trace's routings are fitted. With `may_standardize`, loud layers are."""

    x: Mapping[str, View | None]
    options: Options
    may_standardize: bool
    k: tuple[int, int]
    cotangents: int


class SiteFit(NamedTuple):
    """What was fitted at one site. `subspaces` are its causal modes and top components."""

    observed: Routing
    causal: Routing
    subspaces: dict[str, Subspace]


class Views:
    """The X, H and Y of each site's rows in one run. Sites at the same positions share X and Y."""

    def __init__(self, run: Run, x: Mapping[str, View | None]) -> None:
        self._run, self._x, self._shared = run, x, {}
        self._y = _narrow(run.finite_y(), run.model.logits)

    def of(self, site: str) -> dict[str, Tensor]:
        rows, positions = self._run.rows(site), self._run.model.sites[site].positions
        if positions not in self._shared:
            view = self._x[site]
            self._shared[positions] = (
                view(self._run.window_of(site), rows) if view else 0 * rows[..., :1],
                self._y_at(site),
            )
        x, y = (beside(each, rows) for each in self._shared[positions])
        return {"x": x, "h": rows, "y": y}

    def _y_at(self, site: str) -> Tensor:
        """Return Y at a site's own positions if it is read there, and else its mean."""
        run, model, xp = self._run, self._run.model, library_of(self._y)
        window, grid = run.window_of(site), model.sites[site].positions.grid
        if model.y_rows is grid.whole:
            ranks = grid.mask[run.index].reshape(len(run.index), -1).cumsum(1) - 1
            return at_columns(self._y, np.take_along_axis(ranks, window.places, 1).clip(0))
        real = run.y_window.real
        total = xp.sum(kept_where(real, self._y), axis=1, keepdims=True)
        mean = total / beside(real.sum(1)[:, None, None] * 1.0, total)
        return xp.broadcast_to(mean, (*window.real.shape, mean.shape[-1]))


class Fit:
    """Totals on the model's device, in a `state` that a journal can save.

    Linear kernels need no more. For any other, rows come to the host and into a stream.
    """

    def __init__(
        self, experiment: Experiment, asked: FitOptions, metric: Metric, state: dict[Any, Any]
    ) -> None:
        self._experiment, self._model, self._asked = experiment, experiment.model, asked
        self._metric, self._state, self.is_linear = metric, state, is_linear(asked.options)
        sites, firsts = self._model.sites, {}
        self._probes = {n: experiment.totals(n, state.setdefault(("site", n), {})) for n in sites}
        # X and Y with themselves are added up once for all the sites that share their rows.
        self._first = {
            n: firsts.setdefault((s.positions, n in experiment.loud), n) for n, s in sites.items()
        }
        self._outer = {n: Totals(state.setdefault(("outer", n), {})) for n in firsts.values()}

    def steps(self) -> Iterator[Part]:
        """Add the batches that are not in yet, and yield after each."""
        order = self._experiment.fitted  # a stream takes its landmarks from the first rows
        order = self._model.longest_first(order) if self.is_linear else order
        batches = self._model.in_batches(order, self._rows, start=self._state.get("done", 0))
        for part, rows in batches:
            while rows:
                self._add(*rows.pop(), is_last=part.stop == len(order))
            self._state["done"] = part.stop
            yield part

    def solved(self, *, refined: bool) -> tuple[dict[str, SiteFit], dict[str, Probes]]:
        options, sites = self._asked.options, list(self._model.sites)
        totals = {site: each.totals for site, each in self._probes.items()}
        if self._asked.may_standardize and any(
            _has_loud_columns(t.variances("h")) for t in totals.values()
        ):
            options = options.but(kernels=options.kernels | {"h": Standardized(Linear())})

        def solve(site: str) -> tuple[SiteFit, Probes | None]:
            is_probed = bool(self._experiment.names)
            probes = Probes(self._probes[site], keep_spread=refined) if is_probed else None
            return self._site_fit(site, options), probes

        squares = 4 * SOLVER_SQUARES * max(site.width for site in self._model.sites.values()) ** 2
        with unannounced(), backend.host():
            found = backend.in_parallel(solve, sites, max(1, memory.free_bytes() // (2 * squares)))
        fits, probes = (dict(zip(sites, each, strict=True)) for each in zip(*found, strict=True))
        return fits, varying(probes) if self._experiment.names else {}

    def scorer(self, fit: SiteFit) -> Callable[[Mapping[str, Tensor]], tuple[Scores, Tensor]]:
        """Return the function from a site's views to the observed scores, and to the causal w̃."""

        def on_host(views: Mapping[str, Tensor]) -> tuple[Scores, Tensor]:
            rows = {name: to_host(view).reshape(-1, view.shape[-1]) for name, view in views.items()}
            found: list[Any] = list(vars(fit.observed.scores(**rows)).values())
            found.append(fit.causal.scores(h=rows["h"]).w_tilde)
            shape = *views["h"].shape[:2], -1
            *observed, causal = (beside(np.reshape(each, shape), views["h"]) for each in found)
            return Scores(*observed), causal

        def on_device(views: Mapping[str, Tensor]) -> tuple[Scores, Tensor]:
            u, inner, v = (product(views[n] - beside(c, views[n]), a) for n, (c, a) in maps.items())
            k1, k2 = self._asked.k
            return Scores(u, inner[..., :k1], inner[..., k1 : k1 + k2], v), inner[..., k1 + k2 :]

        if not self.is_linear:
            return on_host
        readouts = fit.observed.readouts
        inner = [
            as_matrix(r)
            for r in (readouts["w"], readouts["w_tilde"], fit.causal.readouts["w_tilde"])
        ]
        maps = {
            "x": as_matrix(readouts["u"]),
            "h": (inner[0][0], np.hstack([a for _, a in inner])),
            "y": as_matrix(readouts["v"]),
        }
        return on_device

    def _rows(self, part: Part) -> list[tuple]:
        """Run one batch forwards and backwards, and free its graph before anything is added."""
        run, asked = self._model.run(part.sequences, gradients=True), self._asked
        views, window = Views(run, asked.x), run.y_window
        numbers = run.index[:, None] * self._model.y_rows.real.shape[1] + np.arange(
            window.real.shape[1]
        )
        draws = self._metric.pulled_back(
            run.vjp, run.y, numbers, window.real, asked.options.seed, asked.cotangents
        )
        return [
            (
                site,
                views.of(site),
                [draw[site] for draw in draws],
                run.window_of(site),
                self._experiment.fit_rows(run, site),
            )
            for site in self._model.sites
        ]

    def _add(
        self,
        site: str,
        views: dict[str, Tensor],
        gradients: Sequence[Tensor],
        window: Window,
        real: np.ndarray,
        *,
        is_last: bool,
    ) -> None:
        outer = {name: views[name] for name in "xy" if self.is_linear}
        self._probes[site].add(views["h"], window, real, **outer)
        self._state["is_float64"] = views["h"].dtype.itemsize == 8
        if not self.is_linear:
            rows = {name: to_host(view)[real] for name, view in views.items()}
            self._stream(
                site,
                rows | {"gradients": np.hstack([to_host(g)[real] for g in gradients])},
                is_last,
            )
            return
        if site in self._outer:
            self._outer[site].add(outer, real, [("x", "x"), ("y", "y")])
        for draw in gradients:
            self._probes[site].totals.add_squares("gradients", kept_where(real, draw))

    def _stream(self, site: str, rows: dict[str, np.ndarray], is_last: bool) -> None:
        """Gather rows until they are a sample; adding few to a stream costs as much as many."""
        options, kept = self._asked.options, self._state.setdefault(("stream", site), {"rows": []})
        kept["rows"].append(rows)
        if sum(map(length, kept["rows"])) >= (size := stream.sample_size(options)) or is_last:
            rows, kept["rows"] = join(kept["rows"]), []
            state = kept.get("state") or stream.start(select(rows, slice(size)), options, {})
            kept["state"] = stream.add_batch(state, rows)

    def _site_fit(self, site: str, options: Options) -> SiteFit:
        totals, outer = self._probes[site].totals, self._outer[self._first[site]]
        covariance = totals.covariance("h", "h")
        if self.is_linear:
            held = {
                pair: (totals if "h" in pair else outer).covariance(*pair)
                for pair in PAIRS
                if pair != ("h", "h")
            }
            gradients = (
                totals.covariance("gradients", "gradients"),
                totals.fourth_moment("gradients"),
            )
            means = {name: totals.mean(name) for name in "xhy"}
            given = LinearTotals(totals.count, means, held | {("h", "h"): covariance}, *gradients)
            dtype = compute_dtype(np.zeros(0, float if self._state["is_float64"] else np.float32))
            routings = linear_routings(given, options, self._asked.k, dtype)
        else:
            routings = stream.finalize(
                self._state["stream", site]["state"], k=self._asked.k
            ).values()
        observed, causal = routings if self._asked.x[site] else map(_without_encoder, routings)
        reads = np.asarray(causal.readouts["v"].coefficients, float)[:, np.asarray(causal.tau) > 0]
        components = leading_components(covariance, max(1, reads.shape[1]))
        subspaces = {
            "modes": projection_on(reads, covariance),
            "components": Subspace(components, components.T),
        }
        return SiteFit(*backend.as_results((observed, self._with_noise(site, causal))), subspaces)

    def _with_noise(self, site: str, routing: Routing) -> Routing:
        """Where a sequence has one Y, one cotangent serves all its rows, and enough are exact."""
        model, decoder, factor = self._model, routing.decoder, 1.0
        if model.y_rows.is_single:
            counts = model.sites[site].positions.counts
            factor = math.sqrt(counts[counts > 0].mean()) * (self._asked.cotangents < model.y_width)
        decoder = dataclasses.replace(decoder, noise=decoder.noise * factor)  # pyright: ignore[reportOptionalOperand]
        return dataclasses.replace(routing, decoder=decoder)


def _without_encoder(routing: Routing) -> Routing:
    return dataclasses.replace(routing, sigma=routing.sigma * np.nan, R=routing.R * np.nan)


def _narrow(y: Tensor, logits: bool) -> Tensor:
    """Return Y for the observed decoder: logits less their mean, and random signed sums of many."""

    def centered(rows: Tensor) -> Tensor:
        rows = below_top(rows, _LOWEST_LOGIT)
        return sketched(rows - library_of(rows).mean(rows, axis=1, keepdims=True), _WIDEST_Y)

    return by_row(centered, y) if logits else sketched(y, _WIDEST_Y)


def _has_loud_columns(variances: np.ndarray) -> bool:
    """Return whether a few would swamp a relative ridge, and none is too quiet to be scaled up."""
    variances = np.sort(variances)
    return len(variances) >= 64 and variances[0] > 0 and variances[-10:].sum() > variances.sum() / 2
