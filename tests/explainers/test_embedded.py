"""Gradients of tables with embedded columns, against plain autograd at the embeddings."""

import pytest
import torch
from captum.attr import Saliency
from torch import nn

import explainmetrics as em

SIZES = [3, 5, 2]


class Table(nn.Module):
    """Two numbers and three codes, in the ways that people write it."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.own = kind, nn.ModuleList(nn.Embedding(size, 4) for size in SIZES)
        self.shared, self.head = nn.Embedding(10, 4), nn.Sequential(nn.Linear(14, 8), nn.Tanh(), nn.Linear(8, 3))

    def embedded(self, codes):
        if self.kind == "offsets":
            return self.shared(codes + torch.tensor([0, 3, 8]))
        return torch.stack([self.own[n](codes[:, n]) for n in (2, 0, 1)], 1)[:, [1, 2, 0]]

    def rest(self, numbers, embedded):
        return self.head(torch.cat([numbers, embedded.flatten(1)], 1))

    def forward(self, numbers, codes=None):
        if self.kind == "one tensor":
            numbers, codes = numbers[:, :2], numbers[:, 2:].long()
        return self.rest(numbers, self.embedded(codes))


@pytest.fixture(params=["own tables", "offsets", "one tensor"])
def case(request):
    numbers, codes = torch.randn(9, 2), torch.stack([torch.randint(size, (9,)) for size in SIZES], 1)
    return (
        Table(request.param),
        numbers,
        codes,
        torch.cat([numbers, codes], 1) if request.param == "one tensor" else (numbers, codes),
    )


def joined(maps):
    return torch.cat(maps, 1) if isinstance(maps, tuple) else maps


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_column_sums_over_its_embedding(case, batch_size):
    net, numbers, codes, inputs = case
    values = numbers.clone().requires_grad_(), net.embedded(codes)
    slopes = torch.autograd.grad(net.rest(*values)[:, 1].sum(), values)
    for name, (first, second) in {
        "saliency": [x.abs() for x in slopes],
        "input_x_gradient": [x * y for x, y in zip(slopes, values, strict=True)],
    }.items():
        found = em.explain(net, inputs, name, target=1, batch_size=batch_size)
        torch.testing.assert_close(joined(found), torch.cat([first, second.sum(2)], 1))


def test_integrated_gradients_add_up(case):
    net, numbers, codes, inputs = case
    rise = net.rest(numbers, net.embedded(codes)) - net.head(torch.zeros(14))
    torch.testing.assert_close(joined(em.explain(net, inputs, "integrated_gradients", target=2)).sum(1), rise[:, 2])


def test_they_are_scored_and_other_gradients_are_refused(case):
    net, *_, inputs = case
    result = em.evaluate(
        net, (inputs, torch.arange(9) % 3), [em.Sparseness(), em.SingleDeletion()], ["input_x_gradient", "occlusion"]
    )
    wanted = em.functional.sparseness(em.explain(net, inputs, "input_x_gradient", target=torch.arange(9) % 3))
    assert result.means()["input_x_gradient/sparseness"] == pytest.approx(float(wanted))
    for explainer in ("smoothgrad", Saliency):
        with pytest.raises(ValueError, match="embeds some of its columns"):
            em.explain(net, inputs, explainer)


def test_noise_never_changes_a_code(case):
    net, *_, inputs = case
    if net.kind == "one tensor":
        with pytest.raises(ValueError, match="would change the codes"):
            em.functional.max_sensitivity(net, "saliency", inputs)
    else:
        assert 0 < em.functional.max_sensitivity(net, "saliency", inputs) < 0.1


@pytest.mark.parametrize("padding_idx", [None, 0])
def test_a_single_code_among_the_numbers(padding_idx):
    net = nn.ModuleList([nn.Embedding(3, 2, padding_idx), nn.Linear(3, 2)])
    x = torch.tensor([[0.5, 2.0], [1.5, 1.0], [-1.0, 0.0]])

    def forward(net, x):
        return net[1](torch.cat([x[:, :1], net[0](x[:, 1].long())], 1))

    wanted = torch.stack([x[:, 0] * net[1].weight[1, 0], net[0](x[:, 1].long()) @ net[1].weight[1, 1:]], 1)
    torch.testing.assert_close(em.explain(net, x, "input_x_gradient", target=1, forward=forward), wanted)
