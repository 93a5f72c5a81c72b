"""The metric of what an edit of the inputs really does."""

from dataclasses import replace
from functools import partial
from typing import cast

from torch import Tensor
from typing_extensions import Unpack

from explainmetrics.core.signatures import takes_options_of
from explainmetrics.core.types import Inputs, Labels, Model
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.functional.edits import EditMeasure, EditSpec, effect, effect_of_batch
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
    """The change in the followed class's probability that an edit of the inputs makes (CaCE; Goyal et al., 2019).

    It reads no attributions, so a run with only such metrics takes no gradient.
    :func:`~explainmetrics.functional.edit_effect` describes each option in full.

    Args:
        edit: Takes a copy of a batch's inputs, and perhaps its ``labels``, and returns the edited inputs.
        model: A module or function, which stays out of the ``state_dict``. ``evaluate`` and the callbacks supply it.
        control: An edit with the same side effects, to compare with. The default is the inputs as they are.
        measure: ``"probability"``, ``"accuracy"`` or ``"flips"``.
        activation: ``None`` follows the raw output.
        kwargs: ``task``, ``forward`` and ``seed``, which are by default the evaluator's, and the options of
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
        return effect(self._contrast, explained)

    def update(self, inputs: Inputs, labels: Labels | None = None) -> None:  # type: ignore[override]
        """Add a batch of intact inputs, and the class to follow for each. The default is its prediction."""
        hints = TaskHints.of_options(self.task, self.activation)
        bound = self._bind(None, None, hints=hints, batch_size=self.batch_size, gradients=False)
        self._add_scores(bound, inputs, labels, None, partial(effect_of_batch, self.score))

    @property
    def _contrast(self) -> EditSpec:
        return EditSpec(self.edit, self.control, self.measure, self.activation)
