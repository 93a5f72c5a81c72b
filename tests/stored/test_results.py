"""A result, a run's progress and a report, each as its first format has it."""

import json
import shutil
from itertools import count
from pathlib import Path

import pytest
import torch
from torch import nn

import explainmetrics as em

HERE = Path(__file__).parent
X, Y = (torch.arange(96.0).reshape(24, 4) * 7 % 11 - 5) / 4, torch.arange(24) % 2


def model():
    net = nn.Sequential(nn.Identity(), nn.Linear(4, 2, bias=False))
    net[1].weight.data = torch.tensor([[1.0, -2, 3, 0.5], [2, 1, -1, 4]])
    return net


def run(explainer=lambda net, x, target: x * net[1].weight[target], **options):
    groups = [f"patient {number // 2}" for number in range(24)]
    options |= {"groups": groups, "batch_size": 8, "examples": 1, "progress": False}
    return em.evaluate(model(), (X, Y), [em.Sparseness(), em.Deletion(steps=2)], {"exact": explainer}, **options)


def test_a_result():
    result = em.Evaluation.load(HERE / "evaluation_v1.json")
    wanted = em.functional.sparseness(X * model()[1].weight[Y], reduction="none")
    torch.testing.assert_close(result.scores["exact"]["sparseness"], wanted.detach())
    assert (result.groups[-1], result.labels.tolist(), len(result.by("label"))) == ("patient 11", Y.tolist(), 2)
    assert [row.difference for row in result.against(run()).rows] == pytest.approx([0] * 4, abs=1e-6)
    assert f"sample {int(wanted.argmax())}," in result.to_html()


def test_a_runs_progress():
    assert len(json.loads(Path(shutil.copy(HERE / "progress_v1.json", "run.json")).read_text())["positions"]) == 16
    torch.testing.assert_close(run(resume="run.json").scores, run().scores)


def test_a_report():
    report = em.TCAVReport.load(HERE / "report_v1.json")
    assert report.means() == {"0/0/third": 1, "0/1/third": 0}  # the signs of the weights' third column
    assert report.cavs["0"].vectors[0, 2] > 0.9
    assert len(report.examples["third"]) == 5


def test_progress_without_fingerprints_is_told_by_all_its_scores():
    before = Path(shutil.copy(HERE / "progress_v1.json", "run.json")).read_bytes()
    calls = count()
    with pytest.raises(ValueError, match="scores otherwise"):  # only from the second batch on
        run(lambda net, x, target: x * net[1].weight[target] ** min(2, 1 + next(calls)), resume="run.json")
    assert Path("run.json").read_bytes() == before
