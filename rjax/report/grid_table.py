"""The grid of a report, as the rows of its tables."""

from typing import Any

import numpy as np

from rjax.report.content import GridView
from rjax.routing.advice import COARSE


def present_grid(view: GridView, names: list[str]) -> dict[str, Any]:
    found = view.sweep
    coarse = np.asarray(found.approximation_error) > COARSE
    held_out = dict(zip(("Encoder", "Decoder"), view.means(), strict=True))

    def rows(values: np.ndarray, strengths: Any) -> list[dict[str, Any]]:
        known, fitted = values[np.isfinite(values)], np.mean(np.asarray(strengths), -1)
        low, high = known.min(initial=1), known.max(initial=0)
        # Differences under 0.05 stay pale, however little the grid varies.
        shades = np.nan_to_num((values - low) / max(high - low, 0.05))
        return [
            {
                "layer": "" if scale else names[layer],
                "scale": float(view.scales[scale]),
                "cells": [
                    {
                        "held_out": values[layer, scale, ridge],
                        "fitted": fitted[layer, scale, ridge],
                        "shade": shades[layer, scale, ridge],
                        "coarse": coarse[layer, scale, ridge],
                        "shown": (scale, ridge) == view.shown,
                    }
                    for ridge in range(len(view.ridges))
                ],
            }
            for layer, scale in np.ndindex(values.shape[:2])
        ]

    sides = zip(held_out.items(), (found.sigma, found.tau), strict=True)
    return {
        "ridges": view.ridge_names(),
        "sides": {name: rows(values, strengths) for (name, values), strengths in sides},
        "coarse": coarse.any(),
        "blank": np.isnan(list(held_out.values())).any(),
    }
