"""The manual's adapter for a detector, which uses public names only."""

import pytest
import torch
from detector import FollowBox
from torch.utils.data import DataLoader, TensorDataset
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

import explainmetrics as em
from explainmetrics import functional as fn
from explainmetrics.callbacks import SparsenessCallback
from tests.support.steps import module_of
from tests.support.trainers import close, gini, validate


@pytest.fixture(scope="module")
def detr():
    torch.manual_seed(0)
    backbone = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    sizes = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "encoder_layers": 1, "decoder_layers": 1}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    own = {"backbone_config": backbone, "backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}
    config = DetrConfig(**own, num_queries=6, num_labels=4, init_std=0.3, **sizes, **heads)
    model = DetrForObjectDetection(config).eval()
    for weight in model.model.encoder.layers[0].self_attn.parameters():
        weight.data *= 0.1  # a trained encoder keeps its tokens' places, which large random weights would blur
    return model


IMAGES = torch.randn(5, 3, 48, 48, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(5) % 4


def logits_by_hand(model, changed):
    """One image at a time: the logits of the query whose box is nearest to the intact image's surest one."""
    rows = []
    for intact, image in zip(IMAGES, changed, strict=True):
        before, after = model(intact[None]), model(image[None])
        box = before.pred_boxes[0, before.logits[0].softmax(1)[:, :-1].max(1).values.argmax()]
        rows.append(after.logits[0, torch.cdist(after.pred_boxes[0], box[None], p=1).argmin()])
    return torch.stack(rows)


def probabilities(logits):
    return logits.softmax(1)[range(5), LABELS]


@pytest.mark.parametrize("batch_size", [None, 2])
def test_an_edit_gets_the_images_and_the_intact_box_is_followed(detr, batch_size):
    edited = logits_by_hand(detr, -IMAGES)
    assert not torch.allclose(edited, FollowBox()(detr, -IMAGES), atol=1e-3)  # so holding the box matters here
    options = {"forward": FollowBox(), "batch_size": batch_size, "reduction": "none"}
    found = fn.edit_effect(detr, torch.neg, IMAGES, LABELS, **options)
    torch.testing.assert_close(found, probabilities(edited) - probabilities(logits_by_hand(detr, IMAGES)))


def test_an_explainer_function_and_segments_get_the_images(detr):
    def gradient(model, images, target):
        return torch.autograd.grad(model(images).gather(1, target[:, None]).sum(), images)[0].abs()

    images = IMAGES.clone().requires_grad_()
    (right,) = torch.autograd.grad(logits_by_hand(detr, images)[range(5), LABELS].sum(), images)
    for explainer in (gradient, "saliency"):
        maps = em.explain(detr, IMAGES, explainer, target=LABELS, forward=FollowBox())
        torch.testing.assert_close(maps, right.abs(), atol=1e-4, rtol=1e-3)

    halves = {"segments": lambda images: (images[:, 0] > 0).long()}
    maps = em.explain(detr, IMAGES, "occlusion", target=LABELS, forward=FollowBox(), attribute_kwargs=halves)
    bright = IMAGES[:, :1] > 0
    fall = logits_by_hand(detr, IMAGES) - logits_by_hand(detr, IMAGES * ~bright)
    torch.testing.assert_close((maps * bright).sum((1, 2, 3)), fall[range(5), LABELS], atol=1e-4, rtol=1e-3)


def test_grad_cam_chooses_its_layer(detr):
    maps = em.explain(detr, IMAGES, "grad_cam", target=LABELS, forward=FollowBox())
    layer = em.describe(detr, (IMAGES, LABELS), forward=FollowBox())["Grad-CAM's layer"].conclusion.split("'")[1]
    assert maps.shape == (5, 1, 48, 48)
    assert maps.any()
    assert torch.equal(maps, em.explain(detr, IMAGES, "grad_cam", target=LABELS, forward=FollowBox(), layer=layer))


def test_other_rows_than_the_held_ones_are_refused_unless_there_is_one_sample(detr):
    def on_two_copies(model, images, target):
        scores = model(images.repeat(2, 1, 1, 1)).gather(1, target.repeat(2)[:, None])
        return torch.autograd.grad(scores.sum() / 2, images)[0].abs()

    options = {"target": LABELS, "forward": FollowBox()}
    with pytest.raises(ValueError, match="batch_size=1"):
        em.explain(detr, IMAGES, on_two_copies, **options)
    alone = em.explain(detr, IMAGES, on_two_copies, batch_size=1, **options)
    torch.testing.assert_close(alone, em.explain(detr, IMAGES, **options), atol=1e-4, rtol=1e-3)


def test_inside_another_function_it_is_refused(detr):
    with pytest.raises(ValueError, match="Inside another function"):
        em.explain(detr, IMAGES, forward=lambda model, inputs: FollowBox()(model, inputs))


class Span(em.Adapter):
    def __call__(self, model, inputs):
        start, end = self.call_model(model, inputs)
        return start[:, :1] + end[:, 1:2]


@pytest.mark.parametrize("losses", [0, 1, 2])
def test_in_a_callback_it_gets_the_models_whole_result(losses):
    class TwoHeads(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh().chunk(2, dim=1)

    def step(module, batch):
        return sum(torch.nn.functional.cross_entropy(x, batch[1]) for x in module.net(batch[0])[:losses]) or None

    net, x = TwoHeads(10, 6), torch.randn(12, 10, requires_grad=True)
    (gradient,) = torch.autograd.grad(Span()(net, x).sum(), x)
    data = DataLoader(TensorDataset(x.detach(), torch.arange(12) % 3), 5)
    found = validate([SparsenessCallback(forward=Span(), target=0)], module_of(step, net=net), data)
    assert found == close({"val/sparseness": gini(gradient.abs())})
