"""Samples, channels, features and labels are read from what the model does, never from sizes that happen to agree."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import explainmetrics as em
from explainmetrics import functional as fn
from tests.support import reference

pytestmark = pytest.mark.filterwarnings("ignore:.*too few examples")


class Around(nn.Module):
    """``run(self, *inputs)`` with some layers to use, of which ``seen`` is the one to read."""

    def __init__(self, run, **layers):
        super().__init__()
        self.run, self.seen, self.out = run, nn.Identity(), nn.LazyLinear(3)
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *inputs):
        return self.out(self.run(self, *inputs).sin().flatten(1))


def pooled_cav(model, x, **options):
    report = em.run_tcav(model, "seen", {"c": x[:3]}, x[3:], x, targets=0, pool="mean", progress=False, **options)
    return report.cavs["seen"].vectors


def branches(net, x):
    return net.seen(torch.cat([net.a(x), net.b(x)], 1).relu())


def mixer(net, x):
    x = net.a(x)
    return net.norm(net.seen(x + net.b(x.mT).mT))


def line(width=6):
    return nn.Linear(6, width)


# Every axis has 6 entries, and so has the batch.
CHANNELS = {
    "joined branches": (branches, {"a": nn.Conv1d(6, 2, 1), "b": nn.Conv1d(6, 4, 1)}, 3, 1),
    "joined 2-D branches": (branches, {"a": nn.Conv2d(6, 3, 1), "b": nn.Conv2d(6, 3, 1)}, 4, 1),
    "transposed": (lambda net, x: net.seen(net.a(x).transpose(1, 2)), {"a": nn.Conv1d(6, 6, 1)}, 3, 2),
    "permuted": (lambda net, x: net.seen(net.a(x).permute(0, 2, 1, 3).contiguous()), {"a": nn.Conv2d(6, 6, 1)}, 4, 2),
    "writer before reader": (
        lambda net, x: net.b(net.seen(net.a(x).relu())),
        {"a": nn.Conv1d(6, 6, 1), "b": line()},
        3,
        1,
    ),
    "only read": (lambda net, x: net.a(net.seen(x).mT), {"a": line()}, 3, 1),
    "a function": (lambda net, x: net.seen(nn.functional.conv1d(x, net.a.weight)), {"a": nn.Conv1d(6, 6, 1)}, 3, 1),
    "a bare weight": (lambda net, x: net.seen(x @ net.a.weight.T), {"a": line()}, 3, 2),
    "stacked steps": (lambda net, x: net.seen(torch.stack([net.a(s) for s in x.unbind(1)], 2)), {"a": line()}, 3, 1),
    "unfolded": (lambda net, x: net.seen(net.a(x).view(len(x), 6, 6)), {"a": line(36)}, 2, None),
    "token mixing": (mixer, {"a": line(), "b": line(), "norm": nn.LayerNorm(6)}, 3, 2),
    "an unused layer": (lambda net, x: net.seen(x), {"a": nn.Conv1d(6, 6, 1)}, 3, None),
}


@pytest.mark.parametrize(("run", "layers", "ndim", "axis"), CHANNELS.values(), ids=CHANNELS)
def test_channels(run, layers, ndim, axis):
    model, x = Around(run, **layers), torch.randn((6,) * ndim)
    model(x)
    options = {}
    if axis is None:
        with pytest.raises(ValueError, match="channel_dim=-1"):
            pooled_cav(model, x)
        axis = options["channel_dim"] = 2
    seen = []
    with model.seen.register_forward_hook(lambda module, args, output: seen.append(output)):
        model(x)
    means = seen[0].movedim(axis, 1).flatten(2).mean(2)
    torch.testing.assert_close(pooled_cav(model, x, **options), em.fit_cavs({"c": means[:3]}, means[3:]).vectors)


@pytest.mark.parametrize("size", [1, 2, 3, 6])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_the_samples_axis(size, axis):
    model = Around(lambda net, x: net.seen(x.movedim(0, axis)).movedim(axis, 0)[:, 0])
    x = torch.randn(size, max(2, size), max(2, size))
    model(x)
    assert torch.equal(em.layer_activations(model, "seen", x), x)
    torch.testing.assert_close(em.layer_gradients(model, "seen", x, 1).double(), reference.gradients(model, x, 1))
    backbone = {"forward": lambda net, x: net.run(net, x)[..., None]}  # no scores to differentiate
    assert torch.equal(em.layer_activations(model, "seen", x, **backbone), x)


@pytest.mark.parametrize("read", [em.layer_activations, em.layer_gradients])
def test_rows_that_are_not_samples_are_refused(read):
    views = Around(lambda net, x: net.seen(x.flatten(0, 1)).view(len(x), -1))
    with pytest.raises(ValueError, match="folded views"):
        read(views, "seen", torch.randn(4, 3, 4))  # as wide as the batch is long
    graphs = Around(lambda net, x, graph: torch.zeros(2, 4).index_add(0, graph, net.seen(x)))
    with pytest.raises(ValueError, match="nodes"):
        read(graphs, "seen", (torch.randn(5, 4), torch.tensor([0, 0, 1, 1, 1])))


@pytest.mark.parametrize(
    "run",
    [
        lambda net, x: net.seen(x) - x.mean(0),
        lambda net, x: net.seen(x / x.max()),
        lambda net, x: net.seen(x).flip(0) + x,
        lambda net, x: net.seen(x).softmax(0),
        lambda net, x: net.rnn(net.seen(x))[0],
        lambda net, x: net.seen(net.embed(x.long().abs()).cumsum(0)),
    ],
)
def test_samples_that_interact_are_refused(run):
    model, x = Around(run, rnn=nn.GRU(4, 4), embed=nn.Embedding(9, 3)), torch.randn(5, 3, 4)
    with pytest.raises(ValueError, match="batch_first=True"):
        em.layer_gradients(model, "seen", x)


def test_a_head_whose_samples_interact_is_refused():
    with pytest.raises(ValueError, match="other rows of its batch"):
        fn.tcav_score(torch.randn(5, 3), lambda x: x - x.mean(0), torch.eye(3))


def test_a_softmax_that_subtracts_the_batchs_maximum_is_no_interaction():
    model, x = Around(lambda net, x: (net.seen(x) - x.max()).softmax(1)), torch.randn(5, 4)
    torch.testing.assert_close(em.layer_gradients(model, "seen", x).double(), reference.gradients(model, x, 0))


def test_a_model_that_takes_its_inputs_through_numpy():
    model, x = Around(lambda net, x: net.seen(torch.from_numpy(x.numpy() * 2))), torch.randn(5, 4)
    torch.testing.assert_close(em.layer_gradients(model, "seen", x), (2 * x).cos() * model.out.weight[0])


@pytest.mark.parametrize("batch_size", [3, 8, 32])
def test_a_study_on_a_model_with_a_fixed_batch_size(batch_size):
    free = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    concept, negatives, x = torch.randn(13, 4) + 1, torch.randn(21, 4), torch.randn(20, 4)
    study = ("0", {"c": concept}, negatives, DataLoader(TensorDataset(x, torch.arange(20) % 3), 8))
    options = {"targets": [0, 2], "batch_size": batch_size, "progress": False}
    fixed = em.run_tcav(free, *study, forward=lambda net, x: net(x.view(8, -1)) + torch.zeros(8, 3), **options)
    for found, wanted in zip(fixed.to_dicts(), em.run_tcav(free, *study, **options).to_dicts(), strict=True):
        assert found == {
            key: pytest.approx(x, 1e-5, nan_ok=True) if isinstance(x, float) else x for key, x in wanted.items()
        }


@pytest.mark.parametrize("entry", [torch.arange(6) % 3, (torch.arange(6) % 3).float(), torch.eye(3).repeat(2, 1)])
def test_labels_under_another_key_need_unpack(entry):
    model, x = Around(lambda net, x: net.seen(x)), torch.randn(6, 4)
    study = (model, "seen", None, None, {"image": x, "kind": entry})
    options = {"cavs": torch.ones(1, 4), "targets": 1, "progress": False}
    with pytest.raises(ValueError, match=r"'kind' may be them.*unpack"):
        em.run_tcav(*study, forward=lambda net, batch: net(batch["image"]), **options)
    assert em.run_tcav(*study, unpack=lambda batch: (batch["image"], batch["kind"]), **options).rows[0].num_samples == 2
    # An entry that the model uses is no label.
    used = em.run_tcav(*study, forward=lambda net, b: net(b["image"]) * b["kind"].view(len(b["kind"]), -1), **options)
    assert used.rows[0].num_samples == 6


def test_a_gradient_that_pools_to_zero_is_no_score():
    model = Around(lambda net, x: net.norm(net.seen(net.a(x))), a=nn.Conv1d(2, 3, 1), norm=nn.InstanceNorm1d(3))
    x = torch.randn(40, 2, 9)
    with pytest.warns(UserWarning, match="zero for every sample"):
        (row,) = em.run_tcav(model, "seen", {"c": x[:20] + 1}, x[20:], x, targets=0, pool="mean").rows
    assert torch.tensor([row.score, row.p_value]).isnan().all()


def test_every_input_that_the_model_uses_needs_attributions():
    def run(net, codes, numbers, weights):
        return torch.cat([net.embed(codes).flatten(1), numbers], 1)

    model, labels = Around(run, embed=nn.Embedding(5, 2)), torch.arange(6) % 3
    inputs, maps = (torch.randint(1, 5, (6, 2)), torch.randn(6, 3), torch.rand(6)), (torch.rand(6, 2), torch.rand(6, 3))

    def at_the_end(maps, **options):
        return fn.perturbation_curves(model, maps, inputs, labels, activation=None, **options)[:, -1]

    def without(codes, numbers):
        return model(codes, numbers, None)[range(6), labels]

    torch.testing.assert_close(at_the_end(maps), without(inputs[0] * 0, inputs[1] * 0))
    torch.testing.assert_close(at_the_end(maps, baseline=(4, 0.5)), without(inputs[0] * 0 + 4, inputs[1] * 0 + 0.5))
    torch.testing.assert_close(at_the_end(maps[1], features=[1]), without(inputs[0], inputs[1] * 0))
    with pytest.raises(ValueError, match=r"uses input 0, input 1.*`features`"):
        at_the_end(maps[1])


def test_a_mask_that_a_layer_reads_is_a_feature_and_a_length_is_not():
    def run(net, image, lesion_mask, count):
        return net.a(torch.cat([image, lesion_mask], 1))[torch.arange(len(image)), count - 1]

    model, (image, lesion) = Around(run, a=nn.Conv2d(2, 3, 1)), torch.rand(2, 4, 1, 5, 5)
    inputs = {"image": image, "lesion_mask": lesion, "count": torch.tensor([1, 2, 3, 1])}
    curves = fn.perturbation_curves(
        model, (image, lesion), inputs, activation=None, forward=lambda m, x: m(*x.values())
    )
    blank = model(image * 0, lesion * 0, inputs["count"])
    torch.testing.assert_close(curves[:, -1], blank[range(4), model(*inputs.values()).argmax(1)])


def test_a_cache_as_long_as_the_batch_does_not_outlive_our_passes():
    def run(net, x):
        if getattr(net, "start", None) is None:
            net.start = torch.zeros(len(x), 4)
        return net.seen(x) + net.start

    model, x = Around(run), torch.randn(5, 4)
    torch.testing.assert_close(em.layer_gradients(model, "seen", x), x.cos() * model.out.weight[0])
    assert not hasattr(model, "start")


@pytest.mark.parametrize("last", [False, True])
def test_an_inputs_channels_come_from_the_convolution_that_reads_it(last):
    model = Around(lambda net, x: net.a((x.movedim(-1, 1) if last else x) * 2 - 1), a=nn.Conv2d(6, 2, 3))
    x, maps = torch.randn(2, 4, 6, 6, 6)
    axis = -1 if last else 1
    wanted = fn.perturbation_curves(model, maps, x, channel_dim=axis)
    assert not torch.allclose(wanted, fn.perturbation_curves(model, maps, x, channel_dim=-axis))
    for form in (maps, maps.mean(axis), maps.mean(axis, keepdim=True)):
        torch.testing.assert_close(fn.perturbation_curves(model, form, x), wanted)


def test_a_module_without_forward_gets_our_error_for_keyword_inputs():
    with pytest.raises(TypeError, match="no `forward` method"):
        em.layer_activations(nn.ModuleDict({"a": nn.ReLU()}), "a", {"x": torch.ones(2, 2)})
