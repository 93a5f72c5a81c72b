"""Attributions of raw texts, as words with a value each."""

from typing import Any, NamedTuple

from torch import Tensor

from explainmetrics.adapters.base import Adapter
from explainmetrics.core.signatures import takes_options_of
from explainmetrics.core.types import Inputs, Model
from explainmetrics.data.batch import Batch
from explainmetrics.evaluation.explain import explain
from explainmetrics.explainer_registry import Method


class Word(NamedTuple):
    """A word as it was written, and the sum of its tokens' attributions."""

    text: str
    value: float


@takes_options_of(explain, without=["create_graph"])
def explain_words(
    model: Model, inputs: Inputs, explainer: Method = "saliency", *, forward: Adapter, **options: Any
) -> list[list[Word]]:
    """For each text, its words in order with their attributions. Padding and special tokens are left out.

    Args:
        model: A text model.
        inputs: Raw texts, pairs, or what :class:`Answer` takes.
        explainer: As for :func:`explain`. One that takes gradients needs the embeddings as its ``layer``.
        forward: :class:`Tokenized` or :class:`Answer`, or another adapter around the former.
        options: Those of :func:`explain`.
    """
    if not isinstance(forward, Adapter):
        raise TypeError("`forward` must show the words. Pass `Tokenized(tokenizer, forward=...)` around your own.")
    tokens = forward.tokens(Batch.of(inputs))
    maps = explain(model, inputs, explainer, forward=forward, **options)
    width = tokens.features.shape[1]
    if not isinstance(maps, Tensor) or maps.shape[1] < width or (maps.shape[1] > width and not forward.lengthens):
        raise ValueError(f"The attributions have no value for each of the {width} tokens. Choose another `layer`.")
    values = maps.reshape(*maps.shape[:2], -1).sum(2).tolist()
    return [
        [Word(text, sum(row[place] for place in places)) for text, places in tokens.words(number)]
        for number, row in enumerate(values)
    ]
