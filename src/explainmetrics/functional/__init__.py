"""The functional interface: each metric as a stateless function."""

from explainmetrics.data.maps import Block
from explainmetrics.functional._scoring import score_maps
from explainmetrics.functional.concentration import complexity, lorenz_curve, sparseness
from explainmetrics.functional.edits import edit_effect
from explainmetrics.functional.faithfulness import (
    average_drop,
    average_gain,
    average_increase,
    comprehensiveness,
    deletion,
    faithfulness_correlation,
    infidelity,
    insertion,
    perturbation_curves,
    relevance_gain,
    single_deletion,
    sufficiency,
)
from explainmetrics.functional.localisation import (
    pointing_game,
    region_auroc,
    region_average_precision,
    relevance_mass_accuracy,
    relevance_rank_accuracy,
)
from explainmetrics.functional.penalty import concept_penalty
from explainmetrics.functional.randomisation import parameter_randomisation, target_randomisation
from explainmetrics.functional.rationales import token_f1, token_iou
from explainmetrics.functional.robustness import max_sensitivity
from explainmetrics.functional.tcav import concept_sensitivity, tcav_score
from explainmetrics.perturbation.imputation import impute

__all__ = [
    "Block",
    "average_drop",
    "average_gain",
    "average_increase",
    "complexity",
    "comprehensiveness",
    "concept_penalty",
    "concept_sensitivity",
    "deletion",
    "edit_effect",
    "faithfulness_correlation",
    "impute",
    "infidelity",
    "insertion",
    "lorenz_curve",
    "max_sensitivity",
    "parameter_randomisation",
    "perturbation_curves",
    "pointing_game",
    "region_auroc",
    "region_average_precision",
    "relevance_gain",
    "relevance_mass_accuracy",
    "relevance_rank_accuracy",
    "score_maps",
    "single_deletion",
    "sparseness",
    "sufficiency",
    "target_randomisation",
    "tcav_score",
    "token_f1",
    "token_iou",
]
