import pytest
import torch
from torch import nn

import explainmetrics as em


class Squares(nn.Module):
    """Its gradient is its input, so SmoothGrad's moments are the noise's."""

    def forward(self, x, attention_mask=None):
        return (x if attention_mask is None else x * attention_mask).square().sum(1, keepdim=True) / 2


def test_the_noise_is_normal_and_follows_each_samples_range():
    x = torch.rand(2, 300) * torch.tensor([[1.0], [50.0]])
    options = {"nt_samples": 50, "abs": False}
    mean = em.explain(Squares(), x, "smoothgrad", attribute_kwargs=options)
    variance = em.explain(Squares(), x, "smoothgrad", attribute_kwargs={**options, "nt_type": "vargrad"})
    wanted = 0.15 * (x.amax(1) - x.amin(1))
    torch.testing.assert_close(variance.mean(1).sqrt(), wanted, rtol=0.03, atol=0)
    torch.testing.assert_close((mean - x).std(1), wanted / 50**0.5, rtol=0.15, atol=0)
    magnitude = em.explain(Squares(), 0 * x, "smoothgrad", attribute_kwargs={"stdevs": 2})
    assert magnitude.mean().item() == pytest.approx(2 * (2 / torch.pi) ** 0.5, rel=0.03)


def test_a_samples_map_is_the_same_in_any_batch_and_with_any_padding():
    x = 1 + torch.rand(7, 10) * torch.arange(1, 8)[:, None]
    whole = em.explain(Squares(), x, "smoothgrad")
    assert torch.equal(em.explain(Squares(), x, "smoothgrad", batch_size=3), whole)
    assert torch.equal(em.explain(Squares(), x[4:5], "smoothgrad"), whole[4:5])
    assert not torch.equal(em.explain(Squares(), x, "smoothgrad", seed=1), whole)
    padded = {"x": nn.functional.pad(x, (0, 3)), "attention_mask": (torch.arange(13) < 10).expand(7, -1)}
    assert torch.equal(em.explain(Squares(), padded, "smoothgrad")[:, :10], whole)
