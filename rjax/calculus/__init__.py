"""What follows from a routing: comparing, translating, truncating, interpreting and testing it."""

from rjax.calculus.ablation import ablate
from rjax.calculus.algorithms import compare_algorithms
from rjax.calculus.attribution import attribution, observable_angles
from rjax.calculus.comparison import compare_all
from rjax.calculus.composition import compose
from rjax.calculus.depth import depth
from rjax.calculus.directions import directions, pca_baseline
from rjax.calculus.linearity import nonlinear_gain
from rjax.calculus.meaning import block_mass, feature_profiles, top_rows
from rjax.calculus.persistence import persistence
from rjax.calculus.similarity import similarity
from rjax.calculus.translation import translate
from rjax.calculus.truncation import truncate

__all__ = [
    "ablate",
    "attribution",
    "block_mass",
    "compare_algorithms",
    "compare_all",
    "compose",
    "depth",
    "directions",
    "feature_profiles",
    "nonlinear_gain",
    "observable_angles",
    "pca_baseline",
    "persistence",
    "similarity",
    "top_rows",
    "translate",
    "truncate",
]
