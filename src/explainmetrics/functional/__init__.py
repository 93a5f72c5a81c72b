"""The formulas, without state."""

from explainmetrics.core.maps import Block
from explainmetrics.functional._scoring import score_maps
from explainmetrics.functional.concentration import complexity, lorenz_curve, sparseness
from explainmetrics.functional.faithfulness import deletion, insertion, perturbation_curves
from explainmetrics.functional.localisation import pointing_game, relevance_mass_accuracy, relevance_rank_accuracy
from explainmetrics.functional.tcav import concept_sensitivity, tcav_score

__all__ = [
    "Block",
    "complexity",
    "concept_sensitivity",
    "deletion",
    "insertion",
    "lorenz_curve",
    "perturbation_curves",
    "pointing_game",
    "relevance_mass_accuracy",
    "relevance_rank_accuracy",
    "score_maps",
    "sparseness",
    "tcav_score",
]
