"""`validate` for every layer of a dataset, and for a grid of scales and ridges, by one sweep."""

from collections.abc import Callable

import jax
import numpy as np

from rjax.report.content import GridView
from rjax.routing.diagnostics import announce
from rjax.routing.problem import seed_from
from rjax.routing.results import Routing
from rjax.routing.sweeping.posing import pose_sweep
from rjax.routing.sweeping.sweep import solve_sweep
from rjax.stats.evaluate import PERMUTATIONS, Evaluation, evaluate
from rjax.stats.splits import take
from rjax.stats.validate import Validation, plan_split, validate
from rjax.workflows.dataset import Dataset
from rjax.workflows.settings import Settings


def validate_layers(
    data: Dataset, settings: Settings, shifts: bool, progress: Callable[[str], None]
) -> tuple[list[Validation], GridView | None]:
    """Each layer at scale 1 and the plain ridge, as `validate` gives it; and the grid, if asked."""
    scales, ridges = settings.grid()
    groups = data.groups if data.group_count > 1 else None
    covariates = data.covariates and data.covariates.columns
    x, y, *hs = (data.views[name] for name in (settings.x, settings.y, *settings.h))
    key = jax.random.key(settings.seed)
    fit = {"kernel": settings.kernels(), "method": settings.method}
    if len(hs) == 1 and not settings.has_grid:
        progress(f"Routing and testing {settings.h[0]}")
        options = {"groups": groups, "shifts": shifts, "covariates": covariates, "key": key}
        return [validate(x, hs[0], y, k=settings.k, ridge=settings.ridge, **fit, **options)], None

    shape = len(hs), len(scales), len(ridges)
    progress("Routing {} × {} × {} layers, scales and ridges".format(*shape))
    fitted, tested, route_key, test_key = plan_split(key, len(x), groups, shifts, 0.5)
    # Quoted, so that no layer can share the name of an outer view.
    layers = {repr(name): take(h, fitted) for name, h in zip(settings.h, hs, strict=True)}
    fit |= {"weights": None, "covariates": take(covariates, fitted), "seed": seed_from(route_key)}
    posed = pose_sweep(take(x, fitted), layers, take(y, fitted), scales, ridges, **fit)
    swept = solve_sweep(posed, settings.k, keep_modes=True)

    new_x, new_y = take(x, tested), take(y, tested)
    null = {"groups": take(groups, tested), "shifts": shifts, "key": test_key}
    null["covariates"] = take(covariates, tested)

    def test(routing: Routing, h: np.ndarray, permutations: int) -> Evaluation:
        return evaluate(routing, new_x, h, new_y, permutations=permutations, **null)

    shown, validations = (scales.index(1), ridges.index(settings.ridge)), []
    encoder, decoder = (np.empty((*shape, count)) for count in settings.k)
    for layer, name in enumerate(settings.h):
        progress(f"Testing {name} ({layer + 1} of {len(hs)})")
        h = take(hs[layer], tested)
        for cell in np.ndindex(shape[1:]):
            routing = swept.routing(layer, *cell)
            if cell == shown:
                announce(routing.converged, routing.R, routing.problems)
            evidence = test(routing, h, PERMUTATIONS if cell == shown else 1)
            encoder[layer, *cell], decoder[layer, *cell] = evidence.encoder, evidence.decoder
            if cell == shown:
                parts = {"routing": routing, "fitted_rows": fitted, "held_out_rows": tested}
                validations.append(Validation(**vars(evidence), **parts))
    grid = GridView(swept.result, scales, ridges, encoder, decoder, shown)
    return validations, grid if settings.has_grid else None
