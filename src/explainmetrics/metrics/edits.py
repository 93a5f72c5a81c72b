"""The metric for the effect of an edit of the inputs on a model's predictions."""

from dataclasses import replace
from functools import partial
from typing import cast

from torch import Tensor
from typing_extensions import Unpack

from explainmetrics.core.signatures import takes_options_of
from explainmetrics.core.types import Inputs, Labels, Model
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.functional.edits import Edited, EditMeasure, EditSpec, edited_batches, effect, effect_of_batch
from explainmetrics.metrics.kwargs import EditEffectKwargs
from explainmetrics.metrics.model_metric import ModelMetric
from explainmetrics.metrics.model_reference import ModelReference
from explainmetrics.model.task import Activation, TaskHints
from explainmetrics.perturbation.editing import Edit

_QUESTIONS = {
    "probability": "How far does the edit of the inputs raise the model's score for the class?",
    "accuracy": "How far does the edit of the inputs raise the share of right answers?",
    "flips": "How often does the edit of the inputs change the model's answer?",
}


class EditEffect(ModelMetric):
    """The change in the target class's probability caused by an edit of the inputs (CaCE; Goyal et al., 2019).

    It uses no attributions, so a run with only such metrics computes no gradients.
    :func:`~explainmetrics.functional.edit_effect` describes each option in full.

    ``forward`` and ``compute`` return a scalar tensor, or one score per sample with ``reduction="none"``.

    Args:
        edit: Takes a copy of a batch's inputs, and optionally its ``labels``, and returns the edited inputs.
        model: A module or function, which is kept out of the ``state_dict``. ``evaluate`` and the callbacks supply it.
        control: An edit with the same side effects, to compare with. The default is the unedited inputs.
        measure: ``"probability"``, ``"accuracy"`` or ``"flips"``.
        activation: ``None`` measures the raw output.
        kwargs: ``task``, ``forward`` and ``seed``, which default to the evaluator's, and the options of
            :class:`SampleMetric`.

    Example:
        >>> import torch
        >>> metric = EditEffect(lambda x: -x, lambda x: x, measure="accuracy")
        >>> metric(torch.tensor([[2.0, 0.0], [1.0, 0.0]]), [0, 0])
        tensor(-1.)
    """

    reads_attributions, tested_against_chance, compares_across_models = False, False, True
    nan_causes = "NaN or inf in the model's output, or no label"
    _settings = ("edit", "control", "measure", "activation", "seed", "task")

    @takes_options_of(ModelMetric.__init__, without=["features", "channel_dim"])
    def __init__(
        self,
        edit: Edit,
        model: Model | None = None,
        *,
        control: Edit | None = None,
        measure: EditMeasure = "probability",
        activation: Activation = "auto",
        **kwargs: Unpack[EditEffectKwargs],
    ) -> None:
        super().__init__(model, **kwargs)
        EditSpec(edit, control, measure, activation).check()
        self._edit, self._control = ModelReference(edit), ModelReference(control)
        self.measure, self.activation, self.asks = measure, activation, _QUESTIONS[measure]

    @property
    def edit(self) -> Edit:
        return cast(Edit, self._edit.get())

    @property
    def control(self) -> Edit | None:
        return self._control.get()

    def score(self, explained: ExplainedBatch) -> Tensor:
        if self.batch_size is not None:
            explained = replace(explained, bound=replace(explained.model, max_rows=self.batch_size))
        return effect(self._spec, explained)

    def update(self, inputs: Inputs, labels: Labels | None = None) -> None:  # type: ignore[override]
        """Add a batch of unedited inputs. ``labels`` are the classes to measure, by default the predicted ones."""
        hints = TaskHints.of_options(self.task, self.activation)
        bound = self._bind(None, None, hints=hints, batch_size=self.batch_size, gradients=False)
        self._add_scores(bound, inputs, labels, None, partial(effect_of_batch, self.score))

    def _score_range(self, explained: ExplainedBatch) -> tuple[float | None, float | None]:
        if self.measure == "probability" and not explained.follows_probability(self.activation):
            return None, None
        return 0.0 if self.measure == "flips" else -1.0, 1.0

    def _edited(self, explained: ExplainedBatch) -> Edited:
        """Return an evaluator's batch after the edit and after the control."""
        return edited_batches(self._spec, self._with_own_options(explained))

    @property
    def _spec(self) -> EditSpec:
        return EditSpec(self.edit, self.control, self.measure, self.activation)
