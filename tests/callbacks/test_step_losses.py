"""What a step does between the model and its loss must not change which output, or which samples, are measured."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.demos.boring_classes import BoringModel
from torch import nn
from torch.utils.data import DataLoader

import explainmetrics as em
from explainmetrics.callbacks import SparsenessCallback, TCAVCallback
from tests.support.steps import X, Y, batches, gradient, mlp, module_of, saliency_gini, sparseness
from tests.support.trainers import close, gini, validate

CE, BCE = F.cross_entropy, F.binary_cross_entropy_with_logits


def through_net(m, x):
    return m.net(x)


def of_task(z, y):
    first = int(y.min()) // 3 * 3
    return CE(z[:, first : first + 3], y - first)


def of_episode(z, y):
    classes, places = y.unique(return_inverse=True)
    return CE(z[:, classes.tolist()], places)


def by_class(z, y):
    return torch.stack([CE(z[y == k], y[y == k]) for k in y.unique()]).mean()


def own_loss_and_a_metric(z, y):
    return F.l1_loss(z.argmax(1).float(), y.float()) - z.log_softmax(1).gather(1, y[:, None]).mean()


def sample_by_sample(z, y):
    return sum(CE(row, label) for row, label in zip(z, y, strict=True))


def second_of_two(z, y):
    return F.binary_cross_entropy(z.softmax(1)[:, 1], y.float())


@pytest.mark.parametrize(
    ("loss", "outputs", "y"),
    [
        (of_task, 9, Y + torch.arange(21) // 8 * 3),
        (of_episode, 9, Y * 2 + torch.arange(21) // 8),
        (by_class, 3, Y * (torch.arange(21) >= 8)),
        (own_loss_and_a_metric, 3, Y),
        (sample_by_sample, 3, Y),
        (second_of_two, 2, Y % 2),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_each_sample_is_explained_for_its_own_class(loss, outputs, y):
    module = module_of(lambda m, b: loss(m(b[0]), b[1]), through_net, net=mlp(outputs))
    assert sparseness(module, batches(y=y)) == close(saliency_gini(module.net, y=y))


@pytest.mark.parametrize(
    ("missing", "replaced"), [(-1, lambda y: y.clamp(min=0)), (255, lambda y: y.masked_fill(y == 255, 0))]
)
def test_labels_that_are_replaced_and_masked_out_do_not_count(missing, replaced):
    module = module_of(lambda m, b: (CE(m.net(b[0]), replaced(b[1]), reduction="none") * (b[1] != missing)).mean())
    has_one = torch.arange(21) % 4 > 0
    found = sparseness(module, batches(y=Y.where(has_one, missing)))
    assert found == close(saliency_gini(module.net, X[has_one], Y[has_one]))


FLAGS = torch.stack([Y % 2, Y - 1, 1 - Y], 1)


@pytest.mark.parametrize(
    ("loss", "y", "outputs"),
    [
        (lambda z, y: F.mse_loss(z[:, 0].sigmoid(), y.float()), Y // 2, 1),
        (lambda z, y: CE(torch.cat([-z, z], 1), y), Y // 2, 1),
        (lambda z, y: BCE(z[y >= 0], y[y >= 0].float()), FLAGS, 3),
        (lambda z, y: (BCE(z, (y + 1) / 2, reduction="none") * (y != 0)).mean(), FLAGS, 3),
    ],
    ids=["brier", "one logit as two", "masked flags", "weighted flags"],
)
def test_the_samples_of_class_one(loss, y, outputs):
    module, cavs = module_of(lambda m, b: loss(m(b[0]), b[1]), through_net, net=mlp(outputs)), torch.randn(5, 16)
    validate([tcav := TCAVCallback("net.0", cavs=cavs, targets=[1])], module, batches(y=y))
    along = gradient(lambda h: module.net[1:](h)[:, outputs // 2], module.net[0](X[Y == 2])) @ F.normalize(cavs).T
    torch.testing.assert_close(torch.tensor([row.magnitude for row in tcav.report.rows]), along.mean(0))


def with_margin(m, x, y=None):
    return m.net(x) if y is None else m.net(x) - F.one_hot(y, 3) * m.net(x) ** 2


def test_a_margin_that_needs_the_labels_is_left_out():
    module = module_of(lambda m, b: CE(m(*b), b[1]), with_margin)
    assert sparseness(module) == close(saliency_gini(module.net))


def test_a_zero_hidden_state_is_no_input():
    x = X.view(21, 5, 2)
    module = module_of(
        lambda m, b: CE(m.rnn(b[0], torch.zeros(1, len(b[0]), 3))[0][:, -1], b[1]), rnn=nn.GRU(2, 3, batch_first=True)
    )
    assert sparseness(module, batches(x=x)) == close(saliency_gini(lambda x: module.rnn(x)[0][:, -1], x))


def test_a_mask_belongs_to_the_crop_of_a_padded_image():
    x, y = torch.randn(12, 2, 6, 6), torch.randint(3, (12, 6, 6))
    net = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 3, 1))
    module = module_of(lambda m, b: CE(m.net(F.pad(b[0], (0, 2, 0, 2)))[..., :6, :6], b[1]), net=net)
    right = gini(gradient(lambda x: net(x)[:, 1, :6, :6] * (y == 1), F.pad(x, (0, 2, 0, 2))).abs().mean(1))
    assert sparseness(module, batches(x=x, y=y), forward=em.Segmentation(1, "labelled")) == close(right)


def test_a_head_that_changes_from_batch_to_batch_is_refused():
    module = module_of(lambda m, b: CE(m(b[0])[len(b[0]) == 8], b[1]), lambda m, x: m.net(x).chunk(2, 1), net=mlp(6))
    with pytest.raises(ValueError, match="A callback follows one model"):
        validate([SparsenessCallback()], module, batches())


def test_a_distance_to_a_constant_shows_neither_labels_nor_a_task():
    module, rows = BoringModel(), torch.randn(20, 32)  # its loss is the distance to ones
    predicted = module(rows).argmax(1)
    assert sparseness(module, DataLoader(rows, 8), target="prediction") == close(saliency_gini(module, rows, predicted))
