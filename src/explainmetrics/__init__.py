"""torchmetrics for explanations. The Lightning callbacks are in ``explainmetrics.callbacks``."""

from explainmetrics.adapters.answer import Answer
from explainmetrics.adapters.base import Adapter
from explainmetrics.adapters.dense import Segmentation, TokenClassification
from explainmetrics.adapters.text import NextToken, Tokenized
from explainmetrics.concepts.cavs import CAVs
from explainmetrics.concepts.concept import Concept, concepts_from_labels
from explainmetrics.concepts.discovery.concept_maps import concept_maps, plot_concept_maps
from explainmetrics.concepts.discovery.discover import discover_concepts
from explainmetrics.concepts.discovery.found import DiscoveredConcepts
from explainmetrics.concepts.fitting.fit import fit_cavs, fit_cavs_from_labels
from explainmetrics.concepts.layer_values import layer_activations, layer_gradients
from explainmetrics.concepts.study.history import TCAVHistory
from explainmetrics.concepts.study.report import TCAVReport
from explainmetrics.concepts.study.row import TCAVRow
from explainmetrics.concepts.study.run_tcav import run_tcav
from explainmetrics.core.version import __version__ as __version__
from explainmetrics.data.batch import Batch
from explainmetrics.evaluation.describe import describe
from explainmetrics.evaluation.evaluate import evaluate
from explainmetrics.evaluation.explain import explain
from explainmetrics.evaluation.words import Word, explain_words
from explainmetrics.explainers.base import Explainer, Explanation, Request
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.functional.penalty import concept_penalty
from explainmetrics.metrics.concentration import Complexity, Sparseness
from explainmetrics.metrics.edits import EditEffect
from explainmetrics.metrics.faithfulness import (
    AverageDrop,
    AverageGain,
    AverageIncrease,
    Comprehensiveness,
    Deletion,
    FaithfulnessCorrelation,
    Infidelity,
    Insertion,
    RelevanceGain,
    SingleDeletion,
    Sufficiency,
)
from explainmetrics.metrics.localisation import (
    PointingGame,
    RegionAUROC,
    RegionAveragePrecision,
    RegionMetric,
    RelevanceMassAccuracy,
    RelevanceRankAccuracy,
)
from explainmetrics.metrics.randomisation import ParameterRandomisation, TargetRandomisation
from explainmetrics.metrics.rationales import TokenF1, TokenIOU
from explainmetrics.metrics.reexplaining import ExplainerMetric
from explainmetrics.metrics.removal import RemovalMetric
from explainmetrics.metrics.robustness import MaxSensitivity
from explainmetrics.metrics.sample_metric import SampleMetric
from explainmetrics.metrics.tcav import TCAVScore
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.description import Description
from explainmetrics.perturbation.experiment import Experiment
from explainmetrics.results.comparison import ModelComparison, ModelComparisonRow
from explainmetrics.results.evaluation import Evaluation
from explainmetrics.results.rows import EvaluationRow
from explainmetrics.results.sample_records import MetricFacts
from explainmetrics.results.slices import Slices
from explainmetrics.results.statistics import Difference

__all__ = [
    "Adapter",
    "Answer",
    "AverageDrop",
    "AverageGain",
    "AverageIncrease",
    "Batch",
    "BoundModel",
    "CAVs",
    "Complexity",
    "Comprehensiveness",
    "Concept",
    "Deletion",
    "Description",
    "Difference",
    "DiscoveredConcepts",
    "EditEffect",
    "Evaluation",
    "EvaluationRow",
    "Experiment",
    "ExplainedBatch",
    "Explainer",
    "ExplainerMetric",
    "Explanation",
    "FaithfulnessCorrelation",
    "Infidelity",
    "Insertion",
    "MaxSensitivity",
    "MetricFacts",
    "ModelComparison",
    "ModelComparisonRow",
    "NextToken",
    "ParameterRandomisation",
    "PointingGame",
    "RegionAUROC",
    "RegionAveragePrecision",
    "RegionMetric",
    "RelevanceGain",
    "RelevanceMassAccuracy",
    "RelevanceRankAccuracy",
    "RemovalMetric",
    "Request",
    "SampleMetric",
    "Segmentation",
    "SingleDeletion",
    "Slices",
    "Sparseness",
    "Sufficiency",
    "TCAVHistory",
    "TCAVReport",
    "TCAVRow",
    "TCAVScore",
    "TargetRandomisation",
    "TokenClassification",
    "TokenF1",
    "TokenIOU",
    "Tokenized",
    "Word",
    "concept_maps",
    "concept_penalty",
    "concepts_from_labels",
    "describe",
    "discover_concepts",
    "evaluate",
    "explain",
    "explain_words",
    "fit_cavs",
    "fit_cavs_from_labels",
    "layer_activations",
    "layer_gradients",
    "plot_concept_maps",
    "run_tcav",
]
