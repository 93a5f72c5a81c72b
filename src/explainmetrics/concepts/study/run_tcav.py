"""The whole TCAV method in one call."""

import warnings
from typing import Literal

from torch import nn
from torch.distributed import ProcessGroup

from explainmetrics.concepts.concept import Concept
from explainmetrics.concepts.examples.comparisons import Concepts
from explainmetrics.concepts.examples.images import Transform
from explainmetrics.concepts.fitting.solvers import Solver
from explainmetrics.concepts.pooling import Pool, Pooling
from explainmetrics.concepts.study.evaluator import TCAVEvaluator
from explainmetrics.concepts.study.options import GivenCAVs, StudyOptions, Targets, Test
from explainmetrics.concepts.study.report import TCAVReport
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.types import Data, Examples, Forward, Layers, MaskOf, NanStrategy, Unpack
from explainmetrics.evaluation.runner import run
from explainmetrics.model.execution.calling import device_of
from explainmetrics.model.task import Activation, TaskOption


def run_tcav(
    model: nn.Module,
    layer: Layers,
    concepts: Concepts | None,
    negatives: Examples | Concept | None,
    data: Data,
    *,
    targets: Targets | None = None,
    solver: Solver = "pattern",
    num_runs: int = 20,
    test: Test = "permutation",
    alpha: float = 0.05,
    pool: Pool = None,
    forward: Forward | None = None,
    unpack: Unpack | None = None,
    seed: int = 0,
    cavs: GivenCAVs | None = None,
    mask: MaskOf | None = None,
    channel_dim: int | Literal["auto"] = "auto",
    ignore_special_tokens: bool = False,
    batch_size: int | None = None,
    nan_strategy: NanStrategy = "propagate",
    check_cavs: bool = True,
    check_scale: bool = True,
    transform: Transform | None = None,
    impact: bool = False,
    activation: Activation = "auto",
    task: TaskOption = "auto",
    process_group: ProcessGroup | None = None,
    progress: bool = True,
) -> TCAVReport:
    """Fit CAVs, score them on ``data``, and test each score against chance.

    The model runs in eval mode. Its modes, gradients and hooks, and the global random state, are left
    as they were.

    Args:
        model: Any torch module.
        layer: A name, a module, or a list of them.
        concepts: A folder with a sub-folder of images per concept, or a mapping of name to examples. Those are a
            tensor of model inputs, a tuple or dict of tensors, a ``Dataset``, a ``DataLoader``, a folder or list of
            images, a ``.pt`` or ``.npy`` file, or a :class:`~explainmetrics.Concept`.
        negatives: Examples that differ from a concept's only by the concept. ``None`` sets each concept
            against the others (relative TCAV).
        data: The samples to score: a ``DataLoader``, a ``Dataset`` or an ``(inputs, labels)`` pair. A sample
            counts for its own class; without labels, for every target.
        targets: Class indices, or a mapping of name to index. ``None`` is for a regression's single output. A
            binary logit has the classes 0 and 1.
        solver: ``"pattern"``, ``"logistic"`` or a scikit-learn linear estimator; see :func:`fit_cavs`.
        num_runs: The number of CAVs per concept, each fitted on a bootstrap resample of both sets.
        test: ``"permutation"``, or ``"ttest"`` for the usual protocol, which rejects far too often.
        alpha: The chance of any false finding in the report.
        pool: ``"mean"`` averages positions or real tokens, ``"first"`` and ``"last"`` take the first and
            the last real token, and ``None`` flattens.
        forward: ``forward(model, inputs)``, for a model that is called in another way.
        unpack: ``unpack(batch)`` returns ``(inputs, labels)``, for batches of another structure.
        seed: Fixes the resamples, the folds and the permutations.
        cavs: Fixed vectors to score in place of ``concepts``, without a test: a :class:`CAVs`, a tensor or
            the path of either, or a mapping of layer to those.
        mask: ``mask(inputs)`` marks the real positions for ``pool``. The default is the model's own mask.
        channel_dim: The axis that ``pool`` keeps. ``"auto"`` takes it from the operations around the layer.
        ignore_special_tokens: Leave a ViT's class token, and what ``special_tokens_mask`` marks, out of the pool.
        batch_size: For examples and data that are not in a ``DataLoader``.
        nan_strategy: ``"ignore"`` leaves out samples with a non-finite output or gradient.
        check_cavs: Refuse ``cavs`` that were fitted at another layer, or with another ``pool``.
        check_scale: Refuse examples whose values are 20 times as large or as small as the evaluated inputs'.
        transform: Makes a tensor, like an evaluated input, of each PIL image among the examples.
        impact: Also estimate each row's ``impact``, which takes a forward pass per concept, layer and batch.
        activation: What ``impact`` follows: ``"auto"`` for the class's probability, ``"sigmoid"`` for multi-label
            logits, or ``None`` for raw outputs. With ``targets=None``, ``"auto"`` takes the output as it is.
        process_group: Each of its ranks passes its shard of ``data`` and all the examples, and gets the whole report.
        progress: Show progress bars.
    """
    study = StudyOptions(
        layer,
        concepts,
        negatives,
        cavs=cavs,
        targets=targets,
        solver=solver,
        num_runs=num_runs,
        test=test,
        alpha=alpha,
        pooling=Pooling(pool, channel_dim, ignore_special_tokens),
        mask=mask,
        forward=forward,
        unpack=unpack,
        batch_size=batch_size,
        nan_strategy=nan_strategy,
        seed=seed,
        check_cavs=check_cavs,
        check_scale=check_scale,
        transform=transform,
        impact=impact,
        activation=activation,
        task=task,
    )
    evaluator = TCAVEvaluator(study, study.layers)
    run(model, data, evaluator, Runtime.of_group(device_of(model), process_group, progress=progress), seed, "Gradients")
    report = evaluator.compute()
    if report.notes:
        warnings.warn(" ".join(report.notes[:10]), stacklevel=2)
    return report
