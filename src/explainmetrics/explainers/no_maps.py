"""What stands in for an explainer where no metric reads attributions."""

import torch

from explainmetrics.explainers.base import Explainer, Explanation, Request
from explainmetrics.model.layout import Layout


class NoMaps(Explainer):
    """It only picks each sample's class, which takes no gradient, and no pass if the labels show it."""

    scales_gradients = explains_rows_alone = True
    is_random, other_side_changes = False, "nothing"

    def explain(self, request: Request) -> Explanation:
        model, batch = request.model, request.batch
        facts = model.facts(batch)
        if (batch.target == "prediction" and batch.classes is None) or facts.batching == "whole" or not facts.width:
            found = model.run(batch, [])
            request.cache.scores = found.scores
        else:
            found = model.without_running(batch)
        classes = model.classes(found)
        blank = torch.zeros(found.size, 1, device=classes.device)
        return Explanation((blank,), [Layout("no attributions", (found.size, 1))], classes)
