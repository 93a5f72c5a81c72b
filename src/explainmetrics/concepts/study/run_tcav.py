"""The whole TCAV method in one call."""

from torch import nn
from torch.distributed import ProcessGroup
from typing_extensions import Unpack

from explainmetrics.concepts.concept import Concept
from explainmetrics.concepts.examples.comparisons import Concepts
from explainmetrics.concepts.study.evaluator import TCAVEvaluator
from explainmetrics.concepts.study.options import Study, StudyKwargs, StudyOptions
from explainmetrics.concepts.study.report import TCAVReport
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.signatures import takes_options_of
from explainmetrics.core.types import Data, Examples, Layers
from explainmetrics.evaluation.loop.own_loop import run
from explainmetrics.model.execution.calling import device_of


@takes_options_of(StudyOptions)
def run_tcav(
    model: nn.Module,
    layer: Layers,
    concepts: Concepts | None,
    negatives: Examples | Concept | None,
    data: Data,
    *,
    process_group: ProcessGroup | None = None,
    progress: bool = True,
    **options: Unpack[StudyKwargs],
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
        targets: Class indices, or a mapping of name to index. ``None`` scores a single output for every sample,
            as in a regression. A binary logit has the classes 0 and 1.
        solver: ``"pattern"``, ``"logistic"`` or a scikit-learn linear estimator; see :func:`fit_cavs`.
        num_runs: The number of CAVs per concept, each fitted on a bootstrap resample of both sets.
        test: ``"permutation"``, or ``"ttest"`` for the usual protocol, which rejects far too often.
        alpha: The chance of any false finding in the report.
        pool: ``"mean"`` averages positions or real tokens, ``"first"`` and ``"last"`` take the first and
            the last real token, and ``None`` flattens.
        sinks: The positions that ``"mean"`` leaves out, among the real ones and from the end if negative. ``"auto"``
            finds those that are many times the others' size in nearly every example, such as a decoder's first.
        forward: ``forward(model, inputs)``, for a model that is called in another way.
        unpack: ``unpack(batch)`` returns ``(inputs, labels)``, for batches of another structure.
        seed: Fixes the resamples, the folds and the permutations.
        cavs: Fixed vectors to score in place of ``concepts``, without a test: a :class:`CAVs`, a tensor or
            the path of either, or a mapping of layer to those.
        mask: ``mask(inputs)`` marks the real positions for ``pool``. The default is the model's own mask.
        channel_dim: The axis that ``pool`` keeps. ``"auto"`` takes it from the operations around the layer.
        ignore_special_tokens: Leave special tokens, and a ViT's class token, out of the pool.
        tokenizer: Shows the special tokens and the words of token ids. The default is that of ``forward``.
        batch_size: The most samples in one pass. By default a loader's batches stay whole, and other data goes in 32s.
        max_samples: Score only a random subset of ``data`` of this size, which follows ``seed``.
        nan_strategy: ``"ignore"`` leaves out samples with a non-finite output or gradient.
        check_cavs: Refuse ``cavs`` that were fitted at another layer, or with another ``pool``.
        check_scale: Refuse examples that are plainly not scaled or normalised as the evaluated inputs are.
        transform: Makes a tensor, like an evaluated input, of each PIL image among the examples.
        impact: Also estimate each row's ``impact`` with an interval, which takes a gradient pass per concept, layer
            and batch.
        activation: What ``impact`` follows: ``"auto"`` for the class's probability or a regression's output, or
            ``None`` for raw outputs.
        task: What the outputs mean: ``"binary"``, ``"multiclass"``, ``"multilabel"`` or ``"regression"``. ``"auto"``
            takes it from the labels. In a regression, every sample counts for every target.
        process_group: Each of its ranks passes its shard of ``data`` and all the examples, and gets the whole report.
        sharded_examples: Each rank passes only its share of every set of examples, and of their ``groups``.
        progress: Show progress bars.
    """
    runtime = Runtime.of_group(device_of(model), process_group, progress=progress)
    with runtime.failing_together():
        study = Study(layer, concepts, negatives, StudyOptions(**options))
        evaluator = TCAVEvaluator(study, study.layers)
        run(model, data, [evaluator], runtime, "Gradients")
        return evaluator.compute(warns=True)
