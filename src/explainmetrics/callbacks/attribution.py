"""Lightning callbacks that log attribution metrics in each validation or test run."""

from lightning.pytorch import LightningModule, Trainer

from explainmetrics.callbacks.base import EvaluationCallback
from explainmetrics.callbacks.keys import monitors_of
from explainmetrics.evaluation.attributions import AttributionEvaluator
from explainmetrics.evaluation.logged import LoggedAttributions, LoggedSparseness


class AttributionCallback(LoggedAttributions, EvaluationCallback[AttributionEvaluator]):
    """Explains each validation or test batch once, and logs every metric as ``val/{name}``.

    The model, its inputs, the labels and the task are taken from the module's own step.

    Args:
        metrics: A mapping of name to metric. A custom metric's ``update`` gets the attributions first, then
            whichever of ``inputs``, ``labels``, ``target``, ``regions``, ``mask`` and ``model`` it names. After a run,
            these objects hold the state for the first DataLoader.
        explainer: One of the names that :func:`~explainmetrics.explain` lists, a Captum attribution
            class or a ``functools.partial`` of one, or a function ``(model, inputs, target)``.
        target: The output to explain: ``"label"``, ``"prediction"`` or an index.
        task: What the outputs mean: ``"binary"``, ``"multiclass"``, ``"multilabel"`` or ``"regression"``. ``"auto"``
            infers it from the step's loss or the first labels, and raises if neither determines it.
        layer: Attribute at this layer's output. Token models need it, and get one value per real token.
        features: The names or positions of the inputs to explain. The default is every input that the model
            uses, masks aside.
        channel_dim: The channel dimension, for the metrics whose own ``channel_dim`` is ``"auto"``. By default it is
            inferred from the model.
        ignore_special_tokens: Leave special tokens, and a ViT's class token, out of the scores.
        every_n_epochs: In ``fit``, measure only in every n-th epoch. In the others, nothing goes to the loggers,
            and monitors see NaN.
        batch_size: The maximum number of samples in one of the callback's forward passes. By default a batch is split
            only to fit into memory.
        max_samples: Score only a random subset of each loader, which is the same in every run and on any ranks.
        max_batches: Score only this many batches from the start of each DataLoader, on each rank.
        module: The name of the submodule that is the model, if the step calls several.
        output: The part of the model's result to explain: a key, an attribute's name, an index, or a function of it.
        forward: An adapter such as ``Segmentation``, which wraps the step's call of the model. Or a function
            ``forward(pl_module, inputs)``, which is then explained instead of that call.
        unpack: ``unpack(batch)`` returns ``(inputs, labels)`` or ``(inputs, labels, regions)``. By default,
            regions are a batch's third item or its ``"regions"`` entry.
        mask: ``mask(inputs)`` returns the padding mask, true at real positions.
            The default is the mask that the model uses.
        attribute_kwargs: Keywords for Captum's ``attribute``, or for your function.
        seed: Seeds the explainer, and the metrics that have no seed of their own.
        log_figures: Send the first metric's best and worst maps over their inputs, and any Deletion or Insertion
            curve, to the loggers.
        tokenizer: The tokenizer that made the token ids. It identifies special tokens, and the words in figures.
        column_names: The names of a table's columns, for the figures.
        class_names: The names of the classes, for the figures.
        prog_bar: Show the logged values in the progress bar.
        strict: Raise if the callback fails during training, instead of logging NaN with a warning.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if trainer.precision == "16-true" and not self._explainer.scales_gradients and stage != "predict":
            raise RuntimeError(
                'With `precision="16-true"`, this explainer\'s gradients can underflow to zero. '
                'Use "saliency" or "input_x_gradient", which scale them, or `precision="16-mixed"`.'
            )
        if stage == "fit" and trainer.is_global_zero:
            for name in self.metrics:
                for monitor_owner, key in monitors_of(trainer, [str(name)]):
                    self.warn_if_not_comparable(type(monitor_owner).__name__, key, name)


class SparsenessCallback(LoggedSparseness, AttributionCallback):
    """Logs the mean Gini index of the model's explanations as ``val/{name}``.

    Args:
        explainer: A name such as ``"saliency"``, a Captum class, or a function ``(model, inputs, target)``.
        name: The last part of the log key.
        nan_strategy: ``"ignore"`` leaves out the samples without a score, which otherwise make the mean NaN.
        kwargs: The options of :class:`AttributionCallback`, such as ``target``, ``layer`` and ``unpack``.
    """
