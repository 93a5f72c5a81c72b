"""A placeholder explainer for runs in which no metric reads attributions."""

from dataclasses import replace

import torch

from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import fresh
from explainmetrics.explainers.base import Explainer, Explanation, Request
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.layout import Layout
from explainmetrics.model.scores import Scores


class NoMaps(Explainer):
    """Only picks each sample's class. That needs no gradient, and no forward pass if the labels give the class."""

    scales_gradients = explains_rows_alone = True
    is_random, class_flip_changes = False, "nothing"

    def explain(self, request: Request) -> Explanation:
        model, batch = request.model, request.batch
        facts = model.facts(batch)
        if (batch.target == "prediction" and batch.classes is None) or facts.batching == "whole" or not facts.width:
            scores = request.cache.scores = plain_scores(model, batch)
        else:
            scores = model.without_running(batch).scores
        classes = request.task.classes(scores, batch)
        blank = torch.zeros(len(classes), 1, device=classes.device)
        return Explanation((blank,), [Layout("no attributions", (len(classes), 1))], classes)


def plain_scores(model: BoundModel, batch: Batch) -> Scores:
    """Return the scores of a batch from :meth:`BoundModel.hold`, in as many forward passes as its size needs."""
    scale, tables = model.facts(batch).scale, []
    for piece in Request(model, replace(batch, real=slice(None))).pieces(NoMaps()):
        with model.measuring(grad=False):
            scores = model.scores(fresh(piece.batch.inputs), scale)
        tables.append(scores.table[piece.batch.real].clone())  # the model may reuse its buffer
    scores = replace(scores, output=scores.output._replace(table=torch.cat(tables)))
    if (position := model.facts(batch).scored_input) is None:
        return scores
    return replace(scores, real=model.outline(batch, [position], scores=True).class_scores.real)
