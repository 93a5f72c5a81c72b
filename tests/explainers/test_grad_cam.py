"""Grad-CAM's layer, and where its cells are laid, against plain torch."""

import pytest
import torch
import transformers as hf
from captum.attr import LayerGradCam
from torch import nn
from torch.nn.functional import interpolate

import explainmetrics as em
from explainmetrics import functional as fn
from tests.support.trainers import Wrapped, close

BLOCKS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
BARE = {"controls": False, "progress": False}


def cells(layer, score, fold=lambda x: x):
    """`fold` puts the layer's channels on axis 1, and its positions on a grid."""
    kept = []
    with layer.register_forward_hook(lambda module, args, output: kept.append(output) or output.clone()):
        total = score().sum()
    values, slopes = fold(kept[0].detach()), fold(torch.autograd.grad(total, kept[0])[0])
    return (values * slopes.mean(tuple(range(2, slopes.ndim)), keepdim=True)).sum(1, keepdim=True).relu()


def assert_same(ours, expected):
    assert expected.max() > 0
    torch.testing.assert_close(ours / expected.max(), expected / expected.max(), atol=1e-4, rtol=0)


def head(channels, rank=2):
    return getattr(nn, f"AdaptiveAvgPool{rank}d")(1), nn.Flatten(), nn.Linear(channels, 3)


class Grow(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.new = nn.Conv2d(width, 2, 3, padding=1)

    def forward(self, x):
        return torch.cat([x, self.new(x.relu())], 1)


def test_a_densely_connected_net_is_read_where_its_maps_have_joined():
    features = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), Grow(8), Grow(10))
    model = Wrapped(nn.Sequential(features, *head(12)), lambda net, x: net[1:](net[0](x).relu_()))
    x = torch.randn(8, 3, 16, 16)
    expected = interpolate(cells(features, lambda: model(x)[:, 1]), (16, 16), mode="bilinear")
    assert_same(em.explain(model, x, "grad_cam", target=1), expected)


@pytest.mark.parametrize("given", [False, True])
def test_a_vit_is_read_at_its_last_block_but_one_or_where_it_is_told(given):
    config = hf.ViTConfig(image_size=(16, 24), patch_size=4, initializer_range=0.3, **BLOCKS)
    model, x = hf.ViTForImageClassification(config).eval(), torch.randn(4, 3, 16, 24)
    blocks = [part for part in model.modules() if hasattr(part, "layernorm_before")]
    layer = blocks[-1].layernorm_before if given else blocks[-2]
    coarse = cells(layer, lambda: model(x).logits[:, 1], lambda x: x[:, 1:].mT.unflatten(2, (4, 6)))
    found = em.explain(model, x, "grad_cam", target=1, layer=layer if given else None)
    assert_same(found, interpolate(coarse, (16, 24), mode="bilinear"))


TURNS = {
    "transposed": (lambda x: x.mT, lambda x: x.mT),
    "upside down": (lambda x: x.flip(2), lambda x: x.flip(2)),
    "a quarter turn": (lambda x: x.rot90(1, (2, 3)), lambda x: x.rot90(-1, (2, 3))),
}


@pytest.mark.parametrize("shape", [(24, 12), (16, 16)])
@pytest.mark.parametrize("name", TURNS)
def test_maps_lie_the_right_way_round_on_an_input_that_the_model_turns(name, shape):
    (turn, back), x = TURNS[name], torch.randn(4, 1, *shape)
    model = Wrapped(nn.Sequential(nn.Conv2d(1, 6, 3, 2, 1), nn.ReLU(), *head(6)), lambda net, x: net(turn(x)))
    coarse = cells(model.net[1], lambda: model(x)[:, 1])
    expected = interpolate(back(coarse), shape, mode="bilinear")
    assert_same(em.explain(model, x, "grad_cam", target=1), expected)

    options = {"attribute_kwargs": {"relu_attributions": True}, "layer": "net.1", "target": 1, **BARE}
    regions = expected[:, 0] >= expected.flatten(1).quantile(0.9, 1)[:, None, None]
    metrics = [em.RelevanceMassAccuracy(), em.AverageDrop()]
    result = em.evaluate(model, (x, torch.ones(4).long(), regions), metrics, LayerGradCam, **options)
    drop = float(fn.average_drop(model, expected, x, [1] * 4))
    assert [row.mean for row in result.rows] == close(
        [float(fn.relevance_mass_accuracy(expected, regions)), drop], 1e-5
    )
    assert float(fn.average_drop(model, coarse, x, [1] * 4)) == close(drop, 1e-5)


@pytest.mark.parametrize(("rank", "size", "kernel"), [(1, 32, 15), (2, 8, 3), (2, 12, 3), (3, 8, 3)])
@pytest.mark.parametrize("transposed", [False, True])
def test_cells_that_all_see_the_whole_input_are_not_turned_by_chance(rank, size, kernel, transposed):
    conv, turn = getattr(nn, f"Conv{rank}d"), lambda x: x.transpose(2, -1) if transposed else x
    for _ in range(12):
        blocks = [part for _ in range(6) for part in (conv(8, 8, kernel, 1, kernel // 2), nn.Tanh())]
        net = nn.Sequential(nn.Sequential(conv(3, 8, 3, 4, 1), *blocks), *head(8, rank))
        model, x = Wrapped(net, lambda net, x: net(turn(x))), torch.randn(2, 3, *[size] * rank)
        coarse = turn(cells(net[0], lambda model=model, x=x: model(x)[:, 0]))
        expected = interpolate(coarse, x.shape[2:], mode=("linear", "bilinear", "trilinear")[rank - 1])
        torch.testing.assert_close(em.explain(model, x, "grad_cam", target=0), expected, atol=1e-7, rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "dtype"),
    [
        (lambda net, x: net(x / 255), torch.uint8),
        (lambda net, x: net(x.detach() / 255), torch.float32),
        (lambda net, x: net[1:](torch.no_grad()(net[0])(x / 255)), torch.float32),
    ],
    ids=["integer pixels", "detached", "a frozen stem"],
)
def test_the_layer_is_found_where_no_gradient_reaches_the_input(call, dtype):
    net, x = (
        nn.Sequential(nn.Conv2d(3, 6, 3, 2), nn.Conv2d(6, 6, 3), nn.ReLU(), *head(6)),
        torch.randint(256, (4, 3, 16, 16)),
    )
    expected = interpolate(cells(net[2], lambda: net(x / 255)[:, 1]), (16, 16), mode="bilinear")
    torch.testing.assert_close(em.explain(Wrapped(net, call), x.to(dtype), "grad_cam", target=1), expected)


def test_a_spectrogram_without_a_channel_axis():
    net = nn.Sequential(nn.Conv2d(1, 6, 3, 2, 1), nn.ReLU(), *head(6))
    model, x = Wrapped(net, lambda net, x: net(x.mT[:, None])), torch.randn(4, 24, 12)
    expected = interpolate(cells(net[1], lambda: model(x)[:, 1]), (12, 24), mode="bilinear")[:, 0].mT
    assert_same(em.explain(model, x, "grad_cam", target=1), expected)


def test_a_time_series_coarse_map_is_resized():
    model, x = nn.Sequential(nn.Conv1d(3, 6, 3, 2, 1), nn.ReLU(), *head(6, 1)), torch.randn(4, 3, 32)
    for coarse in (LayerGradCam(model, model[1]).attribute(x, target=1).detach(), torch.rand(4, 1, 5)):
        fine = interpolate(coarse, 32, mode="linear")
        torch.testing.assert_close(*(fn.deletion(model, maps, x, [1] * 4, steps=8) for maps in (coarse, fine)))


def test_a_texts_map_does_not_depend_on_its_padding():
    model = hf.BertForSequenceClassification(hf.BertConfig(vocab_size=30, initializer_range=0.3, **BLOCKS)).eval()
    ids, real = torch.randint(3, 30, (4, 9)), (torch.arange(9) < 6).expand(4, 9)
    expected = cells(model.bert.encoder.layer[1], lambda: model(ids[:, :6]).logits[:, 1], lambda x: x.mT)[:, 0]
    found = em.explain(model, {"input_ids": ids * real, "attention_mask": real.long()}, "grad_cam", target=1)
    assert_same(found, nn.functional.pad(expected, (0, 3)))


def test_cells_that_have_no_place_in_the_input_are_refused():
    class Latents(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.mix, self.norm = nn.Conv2d(3, 8, 3, 2, 1), nn.Linear(64, 16), nn.LayerNorm(8)
            self.head = nn.Linear(8, 3)

        def forward(self, x):
            return self.head(self.norm(nn.functional.linear(self.conv(x).flatten(2), self.mix.weight).mT).mean(1))

    model, x = Latents(), torch.randn(4, 3, 16, 16)
    with pytest.raises(ValueError, match=r"no place.*`layer`, such as 'conv'"):
        em.explain(model, x, "grad_cam")
    with pytest.raises(ValueError, match="no place"):
        em.explain(model, x, "grad_cam", layer="norm")


def grad_cam_by_hand(layer, score, call=0):
    seen = []
    with layer.register_forward_hook(lambda module, inputs, output: seen.append(output)):
        (slopes,) = torch.autograd.grad(score().sum(), seen[call])
    return (slopes.mean((2, 3), keepdim=True) * seen[call]).sum(1).relu()


@pytest.mark.parametrize("layer", [None, "encoder.1"])
@pytest.mark.parametrize("side", [0, 1])
def test_one_side_of_a_siamese_pair(layer, side):
    class Siamese(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(
                nn.Conv2d(3, 6, 3, padding=1), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
            )

        def forward(self, left, right):
            return torch.cosine_similarity(self.encoder(left), self.encoder(right))

    model, pair = Siamese(), tuple(torch.randn(2, 4, 3, 8, 8))
    wanted = grad_cam_by_hand(model.encoder[1], lambda: model(*pair), side)
    torch.testing.assert_close(em.explain(model, pair, "grad_cam", features=[side], layer=layer)[:, 0], wanted)
    result = em.evaluate(model, [(pair, torch.randn(4))], em.Sparseness(), "grad_cam", features=[side], layer=layer)
    torch.testing.assert_close(
        result.scores["grad_cam"]["sparseness"], em.functional.sparseness(wanted, reduction="none")
    )


def test_a_branch_over_time_and_variables_beside_a_1d_branch():
    class TwoBranches(nn.Module):
        def __init__(self):
            super().__init__()
            self.each = nn.Sequential(nn.Conv2d(1, 8, (7, 1), padding=(3, 0)), nn.ReLU())
            self.mixed, self.head = nn.Conv1d(5, 8, 7, padding=3), nn.Linear(16, 3)

        def forward(self, x):
            both = self.each(x[:, None]).mean((2, 3)), self.mixed(x.transpose(1, 2)).relu().mean(2)
            return self.head(torch.cat(both, 1))

    model, x = TwoBranches(), torch.randn(8, 40, 5)
    wanted = grad_cam_by_hand(model.each, lambda: model(x)[:, 1])
    torch.testing.assert_close(em.explain(model, x, "grad_cam", layer="each", target=1), wanted)
