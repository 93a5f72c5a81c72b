import pytest
import torch
from torch import nn

import explainmetrics as em
from tests.model.test_experiments import LENGTHS, LastStep

X, Y = torch.zeros(6, 3, 8, 8).uniform_(generator=torch.Generator().manual_seed(0)), torch.arange(6) % 3


def cnn():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))


def test_each_conclusion_has_its_evidence_and_its_option():
    facts = em.describe(cnn().append(nn.Softmax(1)), (X, Y), layer="0")
    assert facts["task"] == ("task", "multiclass", "the labels", "task")
    assert facts["outputs"].conclusion == "3, probability"
    assert facts["channels of layer '0'"].conclusion == "axis 1, averaged"
    assert facts["Grad-CAM's layer"].conclusion == "'1', on the input's axes [2, 3]"
    assert all(all(row) for row in facts)
    assert len(repr(facts).splitlines()) == len(facts.to_dicts()) + 1  # a headline for one fact, and a header


def test_it_shows_what_a_measurement_would_refuse():
    batch = {"x": torch.randn(6, 20, 3), "extent": 160 * LENGTHS}
    facts = em.describe(LastStep(lambda x, n: n // 160 - 1), batch)
    assert (facts["task"].conclusion, facts["padding of input 'x'"].conclusion) == ("unknown", "in doubt")
    mixing = nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False), nn.Linear(4, 3))
    assert em.describe(mixing, torch.randn(6, 4))["samples"].conclusion == "interact"


def test_an_option_shows_as_the_users():
    facts = em.describe(cnn(), (X, Y), task="multilabel", channel_dim=None, mask=lambda x: x[:, 0] > 0)
    assert all("your option" in row.evidence for row in facts if row.option in ("task", "channel_dim", "mask"))


@pytest.mark.filterwarnings("ignore:.*too few")
def test_results_and_reports_carry_their_facts():
    model, batch = LastStep(lambda x, n: n - 1), {"x": torch.randn(6, 20, 3), "extent": LENGTHS, "labels": Y % 2}
    result = em.evaluate(model, batch, em.Sparseness(), progress=False)
    assert result.facts["padding of input 'x'"].conclusion == "by the lengths in input 'extent'"
    model = cnn()
    assert list(em.evaluate(model, (X, Y), em.Deletion(), "grad_cam", progress=False).facts) == list(
        em.describe(model, (X, Y))
    )
    report = em.run_tcav(model, "1", {"a": X.flip(1)}, X, (X, Y), targets=[0], pool="mean", progress=False)
    assert report.facts["channels of layer '1'"] == em.describe(model, (X, Y), layer="1")["channels of layer '1'"]
