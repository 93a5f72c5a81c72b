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
            tensor of model inputs, a tuple or dict of tensors, texts, a ``Dataset`` or list of samples, a
            ``DataLoader``, a folder or list of images, a ``.pt`` or ``.npy`` file, or a
            :class:`~explainmetrics.Concept`.
        negatives: Examples that differ from a concept's only by the concept. ``None`` compares each concept
            with the others (relative TCAV).
        data: The samples to score: a ``DataLoader``, a ``Dataset`` or an ``(inputs, labels)`` pair. A sample
            counts for its own class; without labels, for every target.
        targets: Class indices, or a mapping of name to index. ``None`` scores a single output for every sample,
            as in a regression. A binary logit has the classes 0 and 1.
        solver: ``"pattern"``, ``"logistic"`` or a scikit-learn linear estimator; see :func:`fit_cavs`.
        num_runs: The number of CAVs per concept, each fitted on a bootstrap resample of both sets.
        test: ``"permutation"``, or ``"ttest"`` for the usual protocol, which rejects far too often.
        alpha: The family-wise error rate: the probability of any false positive in the report.
        pool: ``"mean"`` averages positions or real tokens, ``"first"`` and ``"last"`` take the first and
            the last real token, and ``None`` flattens.
        sinks: The positions that ``"mean"`` leaves out, counted without padding, and from the end if negative.
            ``"auto"`` finds positions whose activations are many times larger than the others' in nearly every
            example, such as a decoder's first token.
        forward: ``forward(model, inputs)``, for a model that is called in another way.
        unpack: ``unpack(batch)`` returns ``(inputs, labels)``, for batches of another structure.
        seed: Fixes the resamples, the folds and the permutations.
        cavs: Fixed vectors to score in place of ``concepts``, without a test: a :class:`CAVs`, a tensor or
            the path of either, or a mapping of layer to those.
        mask: ``mask(inputs)`` marks the positions that are not padding, for ``pool``. Defaults to the model's own mask.
        channel_dim: The dimension that ``pool`` keeps. ``"auto"`` infers it from the operations around the layer.
        ignore_special_tokens: Leave special tokens, and a ViT's class token, out of the pool.
        tokenizer: Identifies special tokens and decodes token ids. The default is the tokenizer of ``forward``.
        batch_size: The maximum number of samples in a forward pass. By default a ``DataLoader``'s batches are not
            split, and other data runs in batches of 32.
        max_samples: Score only a random subset of ``data`` of this size, drawn with ``seed``.
        nan_strategy: ``"ignore"`` leaves out samples with a non-finite output or gradient.
        check_cavs: Raise if ``cavs`` were fitted at another layer, or with another ``pool``.
        check_scale: Raise if the examples are clearly not scaled or normalised like the evaluated inputs.
        transform: Converts each PIL image among the examples to a tensor, preprocessed like an evaluated input.
        impact: Also estimate each row's ``impact`` with an interval, which takes a gradient pass per concept, layer
            and batch.
        activation: What ``impact`` measures: ``"auto"`` for the class's probability or a regression's output, or
            ``None`` for raw outputs.
        task: What the outputs mean: ``"binary"``, ``"multiclass"``, ``"multilabel"`` or ``"regression"``. ``"auto"``
            infers it from the labels. In a regression, every sample counts for every target.
        process_group: Each of its ranks passes its shard of ``data`` and all the examples, and gets the whole report.
        sharded_examples: Each rank passes only its shard of every set of examples, and of their ``groups``.
        progress: Show progress bars.

    Returns:
        A :class:`TCAVReport` with one row per layer, target and concept.
    """
    runtime = Runtime.of_group(device_of(model), process_group, progress=progress)
    with runtime.failing_together():
        study = Study(layer, concepts, negatives, StudyOptions(**options))
        evaluator = TCAVEvaluator(study, study.layers)
        run(model, data, [evaluator], runtime, "Gradients")
        return evaluator.compute(warns=True)
