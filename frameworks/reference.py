"""What the callbacks must log for a framework's model, in plain torch."""

from dataclasses import dataclass

import pytest
import torch
from torch.nn.functional import normalize

from explainmetrics.callbacks import SparsenessCallback, TCAVCallback
from tests.support.reference import gini_sorted

QUIET = {
    "accelerator": "cpu",
    "devices": 1,
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "enable_checkpointing": False,
}


def logged(trainer, key="val/sparseness"):
    return trainer.callback_metrics[key].item()


def close(value):
    return pytest.approx(value, abs=1e-4)


def sparseness(score, *inputs):
    """The mean Gini index of the saliency maps of `score(*inputs)`. An image's channels are averaged."""
    inputs = [torch.Tensor(x).detach().clone().requires_grad_() for x in inputs]
    maps = [x.abs() for x in torch.autograd.grad(score(*inputs).sum(), inputs)]
    rows = torch.cat([(x.mean(1) if x.ndim > 3 else x).flatten(1) for x in maps], 1)
    return close(sum(gini_sorted(row.numpy()) for row in rows) / len(rows))


def of_class(logits, labels):
    return logits.gather(1, labels.view(-1, 1))


def at_layer(layer, run):
    """The layer's output and the gradient there of what `run()` returns."""
    taps = []

    def tap(module, args, output):
        with torch.enable_grad():
            taps.append((output.detach().clone(), torch.zeros(output.shape, requires_grad=True)))
            return output + taps[-1][1]

    with layer.register_forward_hook(tap):
        total = run().sum()
    ((values, zeros),) = taps
    return torch.Tensor(values), torch.autograd.grad(total, zeros)[0]


@dataclass
class Study:
    """Two TCAV callbacks: one fits a CAV from examples, and one scores fixed vectors, which draws nothing."""

    layer: str
    width: int
    concept: object
    negatives: object
    options: dict

    def __post_init__(self):
        self.vectors = normalize(torch.randn(4, self.width, generator=torch.Generator().manual_seed(0)))
        self.fitted = TCAVCallback(self.layer, {"concept": self.concept}, self.negatives, **self.options)
        self.fixed = TCAVCallback(self.layer, cavs=self.vectors, name="fixed", **self.options)

    @property
    def callbacks(self):
        return [self.fitted, self.fixed]

    def use_callbacks_of(self, trainer):
        """For a framework that has copied them."""
        self.fitted, self.fixed = (x for x in trainer.callbacks if isinstance(x, TCAVCallback))

    def check(self, module, on_concept, on_negatives, on_data, rows=slice(None)):
        """Each `on_...()` runs the model by hand, and returns the target's score for each sample."""
        layer = module.eval().get_submodule(self.layer)
        concept, negatives = (self._pooled(at_layer(layer, run)[0], "mean") for run in (on_concept, on_negatives))
        cav = normalize(concept.mean(0) - negatives.mean(0), dim=0)
        torch.testing.assert_close(self.fitted.report.cavs[self.layer].vectors[0], cav, atol=1e-3, rtol=0)
        along = self._pooled(at_layer(layer, on_data)[1], "sum")[rows] @ self.vectors.T
        report = self.fixed.report
        assert [row.num_samples for row in report.rows] == [len(along)] * 4
        assert [row.score for row in report.rows] == close((along > 0).float().mean(0).tolist())
        assert [row.magnitude for row in report.rows] == pytest.approx(along.mean(0).tolist(), rel=1e-3, abs=1e-7)

    def _pooled(self, values, how):
        return getattr(values.flatten(2), how)(2) if self.options.get("pool") else values.flatten(1)


def both(study, **options):
    return [SparsenessCallback(**options), *study.callbacks]
