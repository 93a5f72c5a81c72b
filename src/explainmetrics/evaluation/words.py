"""``explain_words``: the attributions of raw texts, summed per word."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from torch import Tensor
from typing_extensions import TypedDict, Unpack

from explainmetrics.adapters.base import Adapter
from explainmetrics.core.signatures import takes_options_of
from explainmetrics.core.types import FeatureNames, Inputs, Labels, Layer, MaskFn, Model
from explainmetrics.data.batch import Batch
from explainmetrics.evaluation.explain import explain
from explainmetrics.explainer_registry import Method
from explainmetrics.model.task import TaskOption


class Word(NamedTuple):
    """One word of a text.

    Attributes:
        text: The word as it was written.
        value: The sum of its tokens' attributions.
    """

    text: str
    value: float


class ExplainWordsKwargs(TypedDict, total=False):
    """The keyword arguments that :func:`explain_words` passes on to :func:`explain`."""

    target: Literal["prediction"] | int | Labels
    task: TaskOption
    layer: Layer | None
    mask: MaskFn | None
    attribute_kwargs: Mapping[str, Any] | None
    features: FeatureNames | None
    batch_size: int | None
    seed: int


@takes_options_of(explain, without=["create_graph", "tokenizer"])
def explain_words(
    model: Model,
    inputs: Inputs,
    explainer: Method = "saliency",
    *,
    forward: Adapter,
    **options: Unpack[ExplainWordsKwargs],
) -> list[list[Word]]:
    """Return a list of :class:`Word` for each text, in order. Padding and special tokens are left out.

    Args:
        model: A text model.
        inputs: Raw texts, pairs, or what :class:`Answer` takes.
        explainer: As for :func:`explain`. A gradient-based one needs the embeddings as its ``layer``.
        forward: :class:`Tokenized` or :class:`Answer`, or another adapter that wraps a :class:`Tokenized`.
        options: Passed on to :func:`explain`.
    """
    if not isinstance(forward, Adapter):
        raise TypeError(
            "`forward` must be an adapter that tokenizes the texts. Wrap yours in `Tokenized(tokenizer, forward=...)`."
        )
    tokens = forward.tokens(Batch.of(inputs))
    maps = explain(model, inputs, explainer, forward=forward, **options)
    width = tokens.features.shape[1]
    if not isinstance(maps, Tensor) or maps.shape[1] < width or (maps.shape[1] > width and not forward.lengthens):
        raise ValueError(
            f"The attributions do not have one value for each of the {width} tokens. Choose another `layer`."
        )
    values = maps.reshape(*maps.shape[:2], -1).sum(2).tolist()
    return [
        [Word(text, sum(row[position] for position in positions)) for text, positions in tokens.words(number)]
        for number, row in enumerate(values)
    ]
