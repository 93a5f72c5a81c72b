"""Files in tests/stored were written once, in the format that their names give, and are never regenerated."""

from pathlib import Path

import lightning as L
import pytest
import torch

import explainmetrics as em
from explainmetrics.callbacks import TCAVCallback

STORED = Path(__file__).parent


@pytest.mark.parametrize(("file", "origin"), [("cavs_v1.pt", (None, None)), ("cavs_v2.pt", ("features", "mean"))])
def test_cavs(file, origin):
    cavs = em.CAVs.load(STORED / file)
    assert (cavs.layer, cavs.pool) == origin
    assert (cavs.names, cavs.bias.tolist(), cavs.accuracy.tolist()) == (["wide"], [-4], [1])
    torch.testing.assert_close(cavs.vectors, torch.tensor([[1.0, 0.0]]))


def test_metric_states():
    metrics = {
        "mean": em.Sparseness(),
        "each": em.Sparseness(reduction="none"),
        "deletion": em.Deletion(steps=2),
        "tcav": em.TCAVScore(None, torch.eye(2)),
    }
    torch.nn.ModuleDict(metrics).load_state_dict(torch.load(STORED / "metrics_v1.pt", weights_only=True))
    assert [metric.compute().tolist() for metric in metrics.values()] == [0.5, [0.25, 0.75], 1.5, [1, 0.5]]
    assert metrics["deletion"].curve().tolist() == [4, 1, 0]


def test_metric_states_in_format_2():
    metrics = {"mean": em.Sparseness(), "deletion": em.Deletion(steps=2), "tcav": em.TCAVScore(None, torch.eye(2))}
    torch.nn.ModuleDict(metrics).load_state_dict(torch.load(STORED / "metrics_v2.pt", weights_only=True))
    assert [metric.compute().tolist() for metric in metrics.values()] == [0.5, 1.5, [1, 0.5]]
    assert metrics["deletion"].curve().tolist() == [4, 1, 0]


def test_callback_state():
    states = torch.load(STORED / "callbacks_v1.pt", weights_only=True)
    callback = TCAVCallback("0", {"wide": torch.ones(2, 2)}, torch.ones(2, 2), targets={"cat": 0})
    callback.load_state_dict(states[callback.state_key])
    assert callback.report.rows == [em.TCAVRow("0", "cat", "wide", 0.75, 0.1, 2.0, 0.9, 1.5, 0.001, 0.002, True, 40)]
    assert callback.report.notes == ["A note."]
    with pytest.raises(ValueError, match="Upgrade explainmetrics"):
        callback.load_state_dict({"version": 3})


def test_a_trainers_checkpoint():
    class Stored(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.body, self.head = torch.nn.Linear(2, 3), torch.nn.Linear(3, 2)
            self.deletion = em.Deletion(steps=2, activation=None, nan_strategy="ignore")
            self.tcav = em.TCAVScore(None, torch.eye(2), num_classes=2, nan_strategy="ignore")

        def validation_step(self, batch):
            pass

    model, x = Stored(), torch.randn(20, 2)
    callback = TCAVCallback(model.body, {"up": x + 1}, x, targets=[0, 1], pool="mean")
    trainer = L.Trainer(accelerator="cpu", callbacks=[callback], logger=False, limit_val_batches=0)
    trainer.validate(model, [x], ckpt_path=STORED / "trainer_v1.ckpt")
    assert [(row.layer, row.score, row.significant) for row in callback.report.rows] == [
        ("body", 1, True),
        ("body", pytest.approx(0.8), False),
    ]
    assert (model.deletion.compute(), model.deletion.curve().tolist()) == (-1.625, [-2.5, -2, 0])
    assert model.tcav.compute().tolist() == [[1, 0.5], [0, 1]]
    assert (model.deletion.num_nan, model.deletion.num_nan_curves, model.tcav.num_nan.tolist()) == (1, 1, [0, 1])


def test_callback_state_in_format_2():
    states = torch.load(STORED / "callbacks_v2.pt", weights_only=True)
    callback = TCAVCallback("0", {"wide": torch.ones(2, 2)}, torch.ones(2, 2), targets={"cat": 0})
    callback.load_state_dict(states[callback.state_key])
    (row,) = callback.report.rows
    assert (row.score, row.alignment, row.specific, row.impact) == (0.75, 0.6, True, 0.25)
