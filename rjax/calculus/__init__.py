"""What follows from a routing: comparing, translating, truncating, interpreting and testing it."""

from rjax.calculus.ablation import Ablation, ablate
from rjax.calculus.algorithms import AlgorithmComparison, compare_algorithms
from rjax.calculus.attribution import Angles, Attribution, attribution, observable_angles
from rjax.calculus.bypass import Bypass, bypass
from rjax.calculus.comparison import Comparison, compare, compare_all
from rjax.calculus.composition import Composition, compose
from rjax.calculus.depth import Depth, depth
from rjax.calculus.directions import Directions, PCABaseline, directions, pca_baseline
from rjax.calculus.linearity import NonlinearGain, nonlinear_gain
from rjax.calculus.meaning import FeatureProfiles, TopRows, block_mass, feature_profiles, top_rows
from rjax.calculus.persistence import Persistence, persistence
from rjax.calculus.push import Push, push
from rjax.calculus.similarity import Similarity, similarity
from rjax.calculus.translation import Translation, translate
from rjax.calculus.truncation import Truncation, truncate
from rjax.stats.blocks import BlockMass

__all__ = [
    "Ablation",
    "AlgorithmComparison",
    "Angles",
    "Attribution",
    "BlockMass",
    "Bypass",
    "Comparison",
    "Composition",
    "Depth",
    "Directions",
    "FeatureProfiles",
    "NonlinearGain",
    "PCABaseline",
    "Persistence",
    "Push",
    "Similarity",
    "TopRows",
    "Translation",
    "Truncation",
    "ablate",
    "attribution",
    "block_mass",
    "bypass",
    "compare",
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
    "push",
    "similarity",
    "top_rows",
    "translate",
    "truncate",
]
