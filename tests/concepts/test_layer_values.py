import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from explainmetrics import layer_activations, layer_gradients
from tests.support import reference

X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self, run=lambda net, x: net.head(net.body(x))):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 8), nn.Tanh())
        self.head, self.unused, self.run = nn.Linear(8, 3), nn.Identity(), run

    def forward(self, x):
        return self.run(self, x)


def truth(targets=1):
    net = Net()
    return reference.gradients(lambda a: net.head(net.body[2:](a.relu())), net.body[0](X).detach(), targets).float()


def frozen_backbone(net, x):
    with torch.no_grad():
        x = net.body(x)
    return net.head(x)


MODELS = {
    "plain": Net,
    "frozen": lambda: Net().requires_grad_(False),
    "no_grad": lambda: Net(frozen_backbone),
    "checkpointed": lambda: Net(lambda net, x: net.head(checkpoint(net.body, x, use_reentrant=False))),
    "compiled": lambda: torch.compile(Net(), backend="aot_eager"),
    "dict": lambda: Net(lambda net, x: {"logits": net.head(net.body(x)), "x": x}),
    "tuple": lambda: Net(lambda net, x: (x[..., None], net.head(net.body(x)))),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_layer_before_an_in_place_relu(make, mode):
    model = make()
    model(X)
    expected = truth()
    with mode():
        enabled = torch.is_grad_enabled()
        torch.testing.assert_close(layer_gradients(model, "body.0", X.clone(), 1), expected)
        torch.testing.assert_close(layer_activations(model, "body.0", X.clone()), model.body[0](X))
        assert torch.is_grad_enabled() == enabled


def test_several_layers_and_a_target_per_sample():
    net, labels = Net(), torch.tensor([0, 1, 2, 2, 1, 0])
    found = layer_gradients(net, [net.body[0], "body"], X.double().numpy(), labels)
    torch.testing.assert_close(found, {"body.0": truth(labels), "body": net.head.weight[labels]})


def test_the_model_is_left_as_found_also_after_an_error():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout().eval(), nn.Linear(4, 2))
    model[3].bias.requires_grad_(False)
    before = copy.deepcopy(model)
    layer_gradients(model, "0", X)
    with pytest.raises(ValueError, match="out of range"):
        layer_gradients(model, "0", X, 2)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert [(p.requires_grad, p.grad) for p in model.parameters()] == [(True, None)] * 5 + [(False, None)]
    assert not model[0]._forward_hooks


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_recurrent_layers_come_out_batch_first(kind, batch_first):
    model = nn.ModuleDict({"rnn": kind(4, 5, batch_first=batch_first), "head": nn.Linear(5, 1)})
    x = torch.randn(3, 3, 4)

    def forward(model, x):
        out = model["rnn"](x if batch_first else x.transpose(0, 1))[0]
        return model["head"](out[:, -1] if batch_first else out[-1])

    expected = torch.zeros(3, 3, 5)
    expected[:, -1] = model["head"].weight
    torch.testing.assert_close(layer_gradients(model, "rnn", x, forward=forward), expected)


def test_a_transformer_with_padding():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True), 2)
    inputs = {"src": torch.randn(2, 5, 8), "src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]])}
    torch.testing.assert_close(layer_activations(model, "layers.1", inputs), model(**inputs))


@pytest.mark.parametrize("gain", [1e-3, 1.0])
def test_float16_gradients_neither_vanish_nor_overflow(gain):
    model = nn.Sequential(nn.Identity(), *(nn.Linear(1, 1, bias=False) for _ in range(3)))
    for layer in model[1:]:
        nn.init.constant_(layer.weight, 2 * gain if gain < 1 else 8)
    x, expected = torch.ones(2, 1), model(torch.ones(2, 1)).detach()
    with torch.autocast("cpu", torch.float16):
        torch.testing.assert_close(layer_gradients(model, "0", x), expected, rtol=0.01, atol=0)
    torch.testing.assert_close(layer_gradients(model.half(), "0", x), expected, rtol=0.01, atol=0)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    ("model", "layer", "message"),
    [
        (Net(), "boddy.0", "Did you mean 'body.0'"),
        (Net(), 0, "name such as '0'"),
        (Net(), nn.ReLU(), "not part of the model"),
        (Net(), "unused", "never ran"),
        (Net(lambda net, x: net.head(net.body(x) + net.body(x))), "body", "ran 2 times"),
        (Net(lambda net, x: net.head(net.body(x).detach())), "body", "No gradient reaches"),
        (Net(lambda net, x: net.head(checkpoint(net.body, x, use_reentrant=True))), "body.0", "use_reentrant=False"),
        (Net(lambda net, x: net.head(net.body(net.unused(x.flatten()).view(-1, 4)))), "unused", "one row per sample"),
        (nn.ModuleDict({"a": nn.ReLU()}), "a", "no `forward` method"),
        (nn.Bilinear(4, 4, 2), "", "forward=lambda"),
    ],
)
def test_refusals(model, layer, message):
    with pytest.raises((ValueError, TypeError), match=message):
        layer_gradients(model, layer, X)


def test_a_cache_from_inference_mode_outside_the_module_gets_a_hint():
    with torch.inference_mode():
        cache = torch.ones(8)
    with pytest.raises(RuntimeError, match="inference_mode=False"):
        layer_gradients(Net(lambda net, x: net.head(net.body(x) * cache)), "body", X)


def test_layers_inside_a_time_first_transformer():
    model, x = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8, dropout=0)), torch.randn(3, 3, 4)
    found = layer_activations(model, ["0", "0.norm2"], x, forward=lambda model, x: model(x.transpose(0, 1)))
    torch.testing.assert_close(found, dict.fromkeys(found, model(x.transpose(0, 1)).transpose(0, 1)))


def test_timestamps_keep_their_precision():
    net, seconds = Net(lambda net, x: net.body((x - 1.7e9).float())), 1.7e9 + X.double()
    torch.testing.assert_close(layer_activations(net, "body", seconds), net(seconds))


def test_a_model_that_squeezes_a_batch_of_one():
    net = Net(lambda net, x: net.head(net.body(x)).squeeze())
    torch.testing.assert_close(layer_gradients(net, "body.0", X[:1], 1), truth()[:1])


def test_samples_that_mix_are_refused():
    with pytest.raises(ValueError, match="track_running_stats=True"):
        layer_gradients(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, track_running_stats=False)), "0", X)


def test_code_that_was_compiled_before_the_hook_existed():
    model = torch.compile(Net().eval(), backend="aot_eager")
    with torch.no_grad():
        model(X)
        torch.testing.assert_close(layer_activations(model, "body.0", X), model.body[0](X))


def test_reading_a_loader_leaves_the_random_state():
    model, data, before = nn.Linear(4, 2), torch.utils.data.DataLoader(torch.ones(5, 4), 2), torch.get_rng_state()
    layer_activations(model, model, data)
    assert torch.equal(torch.get_rng_state(), before)
