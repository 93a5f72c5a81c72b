"""torchmetrics for explanations. The Lightning callbacks are in ``explainmetrics.callbacks``."""

from explainmetrics.concepts.cavs import CAVs
from explainmetrics.concepts.concept import Concept, concepts_from_labels
from explainmetrics.concepts.fitting.fit import fit_cavs, fit_cavs_from_labels
from explainmetrics.concepts.study.report import TCAVReport, TCAVRow
from explainmetrics.concepts.study.run import run_tcav
from explainmetrics.metrics.concentration import Complexity, Sparseness
from explainmetrics.metrics.faithfulness import Deletion, Insertion
from explainmetrics.metrics.localisation import PointingGame, RelevanceMassAccuracy, RelevanceRankAccuracy
from explainmetrics.metrics.per_sample import SampleMetric
from explainmetrics.metrics.tcav import TCAVScore
from explainmetrics.model.access import layer_activations, layer_gradients

__version__ = "0.1.0"

__all__ = [
    "CAVs",
    "Complexity",
    "Concept",
    "Deletion",
    "Insertion",
    "PointingGame",
    "RelevanceMassAccuracy",
    "RelevanceRankAccuracy",
    "SampleMetric",
    "Sparseness",
    "TCAVReport",
    "TCAVRow",
    "TCAVScore",
    "concepts_from_labels",
    "fit_cavs",
    "fit_cavs_from_labels",
    "layer_activations",
    "layer_gradients",
    "run_tcav",
]
