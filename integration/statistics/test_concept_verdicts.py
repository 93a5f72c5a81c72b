"""`specific` and the interval of `impact`, against known truths. `-s` prints the figures."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import explainmetrics as em
from explainmetrics.callbacks import TCAVCallback


def test_specific_follows_the_examples_own_variation():
    """Examples vary mostly in 5 of 200 features, and the classes read those too."""
    scale = torch.where(torch.arange(200) < 5, 10.0, 1.0)
    model = nn.Sequential(nn.Identity(), nn.Linear(200, 500))
    model[1].weight.data *= scale
    examples, negatives = torch.randn(2, 60, 200) * scale
    examples += 3 * torch.randn(200) * scale
    data = torch.randn(500, 200), torch.arange(500)
    rows = em.run_tcav(model, "0", {"c": examples}, negatives, data, targets=range(500), progress=False).rows

    residuals = torch.cat([x - x.mean(0) for x in (examples, negatives)])
    along = (residuals @ nn.functional.normalize(model[1].weight.detach()).T).square().sum(0)
    features = (residuals.square().sum() / along).clamp(max=200)
    squares, significant = np.array([[row.alignment**2, row.significant] for row in rows]).T
    wanted = (squares > stats.beta.isf(0.05, 0.5, (features - 1) / 2)) & (significant > 0)
    assert [row.specific for row in rows] == wanted.tolist()
    assert wanted.mean() <= 0.1 < 0.3 < (squares > stats.beta.isf(0.05, 0.5, 199 / 2)).mean()


@pytest.mark.parametrize(("size", "sources", "strength"), [(30, 30, 0), (30, 30, 1), (50, 10, 1)])
def test_the_interval_of_impact_covers_other_draws_of_the_examples(size, sources, strength):
    model = nn.Sequential(nn.Identity(), nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 3))
    model[3].weight.data *= 4
    shift, population, covered = strength * torch.randn(12), torch.randn(200_000, 12), []
    truth = (model(population).softmax(1) - model(population - shift).softmax(1)).mean(0).tolist()
    groups = torch.arange(size) % sources

    def concept():
        examples = shift + 0.9 * torch.randn(sources, 12)[groups] + 0.4 * torch.randn(size, 12)
        return em.Concept(examples, negatives=torch.randn(size, 12), groups=groups)

    for _ in range(60):
        options = {"targets": range(3), "impact": True, "task": "multiclass", "num_runs": 1, "progress": False}
        report = em.run_tcav(model, "0", {x: concept() for x in range(5)}, None, torch.randn(30, 12), **options)
        covered += [row.impact_low <= truth[row.target] <= row.impact_high for row in report.rows]
    print(f"\n{sources} sources, strength {strength}: {np.mean(covered):.1%} of {len(covered)} intervals cover")
    assert 0.92 <= np.mean(covered) <= 0.98


def test_the_interval_is_the_same_for_a_model_that_ends_in_a_softmax_and_is_kept_in_checkpoints():
    model, (a, b, x) = nn.Sequential(nn.Identity(), nn.Linear(6, 3)), torch.randn(3, 20, 6)
    data, options = (x, torch.arange(20) % 3), {"targets": [0, 2], "impact": True}
    plain, ended = (
        em.run_tcav(net, "0", {"c": a + 1}, b, data, **options) for net in (model, nn.Sequential(*model, nn.Softmax(1)))
    )
    assert [row.impact_low for row in ended.rows] == pytest.approx([row.impact_low for row in plain.rows], abs=1e-5)
    saved, loaded = (TCAVCallback("0", {"c": a}, b, **options) for _ in range(2))
    saved.reports = [plain]
    loaded.load_state_dict(saved.state_dict())
    assert loaded.report == plain
