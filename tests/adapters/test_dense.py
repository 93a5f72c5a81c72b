"""Outputs with positions, through `evaluate`, `run_tcav` and the callbacks, against plain autograd."""

import numpy as np
import pytest
import torch
from captum.attr import IntegratedGradients
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import BertConfig, BertForTokenClassification

import explainmetrics as em
from explainmetrics.callbacks import AttributionCallback
from tests.support import reference
from tests.support.adapters import check_everywhere, gradients_at, text_curve
from tests.support.trainers import Wrapped, validate


@pytest.mark.parametrize("positions", ["predicted", "labelled"])
def test_a_token_classifier(positions):
    config = BertConfig(
        vocab_size=30,
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=16,
        num_labels=3,
        initializer_range=0.4,
    )
    net, lengths = BertForTokenClassification(config).eval(), torch.tensor([9, 3, 6, 4, 8, 3])
    mask = (torch.arange(9) < lengths[:, None]).long()
    ids, special = torch.randint(1, 30, (6, 9)) * mask, 1 - mask * (torch.arange(9) > 0)
    labels = torch.randint(3, (6, 9)).where(special == 0, -100)
    labels[1, 1:3] = 0
    index, rows, gradients = (
        1 if positions == "labelled" else net(ids, mask).logits.argmax(2).flatten().mode().values.item(),
        [],
        [],
    )
    for row, length in enumerate(lengths):
        alone = ids[row, None, :length]
        chosen = (labels[row, :length] if positions == "labelled" else net(alone).logits[0].argmax(1)) == index
        chosen[0] = False
        if not chosen.any():
            rows.append((np.nan, np.nan))
            continue

        def scores(x, chosen=chosen):
            return net(x).logits[0, chosen].mean(0)

        first, later = gradients_at([net.bert.embeddings, net.bert.encoder.layer[0]], lambda x=alone: scores(x)[index])
        strengths = first[0].abs().mean(1)
        area = text_curve(alone, strengths, special[row] == 0, 7, lambda x: scores(x).softmax(0)[index])
        rows.append((reference.gini(strengths), area))
        gradients.append(later[0].sum(0))
    batch = {"input_ids": ids, "attention_mask": mask, "special_tokens_mask": special, "labels": labels}
    concept, negatives = ({"input_ids": torch.randint(1, high, (20, 5))} for high in (10, 30))
    wanted, data = (*zip(*rows, strict=True), torch.stack(gradients)), DataLoader([batch], batch_size=None)
    forward = em.TokenClassification(index, positions)
    check_everywhere(
        net,
        forward,
        data,
        "bert.encoder.layer.0",
        {"low": concept},
        negatives,
        wanted,
        at="bert.embeddings",
        baseline=7,
    )


class UNet(nn.Module):
    def __init__(self, classes=3, ending=lambda x: x):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh())
        self.middle = nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(4, 6, 3, padding=1), nn.Tanh())
        self.up, self.out, self.ending = nn.ConvTranspose2d(6, 4, 2, 2), nn.Conv2d(8, classes, 1, bias=False), ending

    def forward(self, x):
        skip = self.down(x)
        return self.ending(5 * self.out(torch.cat([skip, self.up(self.middle(skip))], 1)))


@pytest.mark.parametrize(
    ("classes", "ending", "positions"),
    [
        (3, None, "predicted"),
        (3, None, "labelled"),
        (1, None, "predicted"),
        (1, "sigmoid", "predicted"),
        (3, "softmax", "labelled"),
    ],
)
def test_a_unet(classes, ending, positions):
    endings = {None: lambda x: x, "sigmoid": torch.sigmoid, "softmax": lambda x: x.softmax(1)}
    net, x, labels = UNet(classes, endings[ending]), 2 * torch.randn(5, 1, 8, 8), torch.randint(3, (5, 1, 8, 8))
    labels[3] = 0
    rows, gradients, column = [], [], min(1, classes - 1)
    for image, truth in zip(x[:, None], labels, strict=True):
        outputs = net(image)[0]
        predicted = outputs.argmax(0) if classes > 1 else outputs[0] > (0.5 if ending else 0)
        chosen = (truth[0] if positions == "labelled" else predicted) == 1
        if not chosen.any():
            rows.append((np.nan, np.nan))
            continue

        def scores(flat, chosen=chosen):
            return net(flat.view(1, 1, 8, 8))[0][:, chosen].mean(1)

        def logits(flat):
            found = scores(flat)
            found = torch.cat([1 - found if ending else 0 * found, found]) if classes == 1 else found
            return (found.log() if ending else found)[None]

        strengths = torch.autograd.functional.jacobian(scores, image.flatten())[column].abs()
        rows.append(
            (
                reference.gini(strengths),
                reference.area(reference.curve(logits, strengths, image.flatten(), 1, 2, False)),
            )
        )
        gradients.append(gradients_at([net.middle], lambda image=image: scores(image)[column])[0][0].sum((1, 2)))
    wanted, data = (*zip(*rows, strict=True), torch.stack(gradients)), DataLoader(TensorDataset(x, labels), 3)
    concept, negatives = torch.randn(2, 20, 1, 8, 8)
    check_everywhere(net, em.Segmentation(1, positions), data, "middle", {"bright": concept + 1}, negatives, wanted)


def test_the_positions_stay_fixed_for_every_explainer_and_on_their_own():
    net, x, forward = UNet(), torch.randn(4, 1, 8, 8), em.Segmentation(1)
    chosen = net(x).argmax(1, keepdim=True) == 1

    def scores(images, chosen=chosen):
        return (net(images) * chosen).sum((2, 3)) / chosen.sum((2, 3))

    wanted = IntegratedGradients(scores).attribute(x, target=1, additional_forward_args=chosen).float()
    for explainer in (
        "integrated_gradients",
        IntegratedGradients,
        lambda model, x, target: IntegratedGradients(model).attribute(x, target=target, internal_batch_size=4),
    ):
        torch.testing.assert_close(em.explain(net, x, explainer, forward=forward).float(), wanted)
    torch.testing.assert_close(em.Deletion(net, forward=forward)(wanted, x), em.Deletion(scores)(wanted, x, [1] * 4))
    every = [em.MaxSensitivity(num_draws=1), em.TargetRandomisation(), em.Infidelity(segments=2, num_draws=3)]
    result = em.evaluate(net, (x, torch.randint(3, (4, 1, 8, 8))), every, "grad_cam", layer="middle", forward=forward)
    assert all(np.isfinite(row.mean) for row in result.rows)
    found = em.discover_concepts(net, "middle", x, target=1, n_concepts=2, forward=forward)
    assert found.maps(x).shape == (4, 2, 4, 4)


def test_the_errors_name_the_choices():
    net, x = UNet(), torch.randn(4, 1, 8, 8)
    with pytest.raises(ValueError, match=r"NextToken\(\).*TokenClassification\(index\).*Segmentation\(index\)"):
        em.explain(net, x)
    for forward, message in [
        (em.Segmentation(3), "has 3 classes"),
        (em.Segmentation(1, "labelled"), "a class index for each position"),
        (em.TokenClassification(1), r"\(B, T, n_classes\)"),
        (em.NextToken(), r"\(B, T, n_tokens\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            em.explain(net, x, forward=forward)


@pytest.mark.parametrize("positions", ["predicted", "labelled"])
def test_a_choice_inside_a_function_could_not_hold_its_positions_and_is_refused(positions):
    net, x, road = UNet(1), torch.randn(4, 1, 8, 8), em.Segmentation(1, positions)
    for model, forward in [(net, lambda net, x: road(net, 2 * x)), (lambda x: road(net, x), None)]:
        with pytest.raises(ValueError, match=r"itself as `forward`"):
            em.functional.deletion(model, x, x, forward=forward)
    assert em.Segmentation(1)(net, x).shape == (4, 1)  # outside a measurement, there is nothing to hold


def test_outputs_that_would_be_misread_are_refused():
    net, x, labels = UNet(1), torch.randn(4, 1, 8, 8), torch.randint(2, (4, 8, 8))
    for positions, call in [
        ("predicted", lambda net, x: net(x)[:, 0]),
        ("labelled", lambda net, x: net(x).movedim(1, -1)),
    ]:
        with pytest.raises(ValueError, match="no grid on"):
            em.evaluate(net, (x, labels), em.Sparseness(), forward=em.Segmentation(1, positions, call))
    with pytest.raises(ValueError, match="Name an earlier `layer`"):
        em.explain(net, x, "grad_cam", forward=em.Segmentation(1))
    forward, data = em.Segmentation(1, "labelled"), DataLoader(TensorDataset(x, 255 * labels), 4)
    with pytest.raises(ValueError, match="No sample has a class"):
        em.evaluate(net, data, em.Sparseness(), forward=forward)
    with pytest.warns(UserWarning, match="no sample had a class"):
        validate([AttributionCallback({"sparseness": em.Sparseness()}, forward=forward)], Wrapped(net), data)
