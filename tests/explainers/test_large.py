"""Explainers on many features or with many steps."""

import pytest
import torch
from torch import nn

import explainmetrics as em


@pytest.mark.parametrize("name", ["lime", "kernel_shap"])
def test_rows_that_share_their_draws_get_a_linear_models_terms(name):
    model, x = nn.Linear(90, 2).double(), torch.randn(5, 90).double()
    mask = torch.arange(90) < torch.tensor([90, 70, 90, 30, 70])[:, None]
    maps = em.explain(model, x, name, target=1, mask=lambda _: mask)
    torch.testing.assert_close(maps, (x * model.weight[1] * mask).detach(), atol=1e-4, rtol=0)


def test_too_many_steps_for_gausss_rule_are_refused():
    model, x = nn.Linear(3, 2), torch.ones(1, 3)
    with pytest.raises(ValueError, match="riemann_middle"):
        em.explain(model, x, "integrated_gradients", attribute_kwargs={"n_steps": 100_000})
    options = {"n_steps": 5000, "method": "riemann_middle"}
    found = em.explain(model, x, "integrated_gradients", target=0, attribute_kwargs=options)
    torch.testing.assert_close(found[0].float(), model.weight[0].detach(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("target", ["prediction", 1, -1, torch.tensor([0, 2, -100, 1]), torch.tensor([0, 2, 2, 1])])
@pytest.mark.parametrize("name", ["saliency", "input_x_gradient"])
def test_a_plain_model_needs_no_probe_for_the_same_maps(name, target):
    model, x = nn.Sequential(nn.Linear(5, 7), nn.ReLU(inplace=True), nn.Linear(7, 3)), torch.randn(4, 5)
    plain, probed = (em.explain(model, x, name, target=target, batch_size=size) for size in (None, 4))
    torch.testing.assert_close(plain, probed, equal_nan=True)
