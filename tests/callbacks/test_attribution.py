"""The callbacks with each kind of model, batch, explainer and metric."""

from functools import partial

import lightning as L
import pytest
import torch
from captum.attr import (
    DeepLift,
    FeatureAblation,
    IntegratedGradients,
    LayerGradCam,
    LayerGradientXActivation,
    LayerIntegratedGradients,
    NoiseTunnel,
    Saliency,
)
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric, Metric, MinMaxMetric

import explainmetrics as em
from explainmetrics import functional as fn
from explainmetrics.callbacks import AttributionCallback, SparsenessCallback, TCAVCallback
from tests.support import reference
from tests.support.trainers import (
    CONCEPTS,
    NEGATIVES,
    REGIONS,
    Model,
    Wrapped,
    X,
    Y,
    callbacks,
    close,
    expected,
    gini,
    input_gradients,
    loader,
    logged,
    trainer,
    validate,
)


class Idle(Model):
    def validation_step(self, batch, batch_idx):
        pass


def logs_gini(maps):
    return close({"val/sparseness": gini(maps)})


def compiled_part():
    model = Model()
    model.net = torch.compile(model.net, backend="aot_eager")
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.compile(Model(), backend="aot_eager"),
        compiled_part,
        lambda: Model().requires_grad_(False),
        lambda: Wrapped(Model().net, lambda net, x: checkpoint(net, x, use_reentrant=False)),
        lambda: Wrapped(Model().net, lambda net, x: (net(x), x)),
        lambda: Wrapped(Model().net, lambda net, x: {"logits": net(x), "flat": x.flatten(1)}),
        lambda: Wrapped(Model().net, lambda net, x: net(x.mul_(2) / 2)),
    ],
    ids=["compiled", "compiled part", "frozen", "checkpointed", "tuple", "dict", "in place"],
)
def test_models(make):
    run, model = trainer(callbacks()), make()
    for _ in range(2):  # the second time, compiled code exists already
        run.validate(model, loader(), verbose=False)
        assert logged(run) == close(expected(Model()))


def test_a_backbone_under_no_grad():
    model = Wrapped(Model().net, lambda net, x: net[4:](torch.no_grad()(net[:4])(x)))
    assert validate(callbacks()[1:], model) == validate(callbacks()[1:])
    with pytest.raises(ValueError, match=r"requires_grad_\(False\)"):
        validate([SparsenessCallback()], model)


def test_a_recurrent_model():
    net, x = nn.ModuleList([nn.LSTM(6, 5, batch_first=True), nn.Linear(5, 3)]), X[:, 0]
    model = Wrapped(net, lambda net, x: net[1](net[0](x)[0].tanh().mean(1)))
    data = DataLoader(TensorDataset(x, Y), batch_size=4)
    assert validate([SparsenessCallback()], model, data) == logs_gini(reference.gradients(model, x, Y))
    cavs = torch.randn(1, 6, 5)
    score = reference.tcav(lambda h: net[1](h.tanh().mean(1)), net[0](x[Y == 1])[0].detach(), cavs, 1)
    found = validate([TCAVCallback(net[0], cavs=cavs, targets=[1])], model, data)
    assert found == close({"val/tcav/net.0/1/0": score.item()})


def test_targets():
    for target, classes in [("prediction", Model().eval()(X).argmax(1)), (-1, 2)]:
        for explainer in ("saliency", Saliency):
            found = validate(
                [SparsenessCallback(explainer, target=target)], data=DataLoader(TensorDataset(X), batch_size=4)
            )
            assert found == logs_gini(input_gradients(Model(), targets=classes))
    partly = DataLoader(TensorDataset(X, Y.where(torch.arange(23) > 5, -100)), batch_size=4)
    assert validate([SparsenessCallback()], data=partly) == logs_gini(input_gradients(Model(), slice(6, None)))


def test_explainers():
    def check(explainer, maps, **options):
        assert validate([SparsenessCallback(explainer, **options)]) == logs_gini(maps)

    model = Model().eval()
    check("input_x_gradient", input_gradients(model) * X)
    check(lambda model, inputs, target: (inputs * (target + 1)[:, None, None, None]).detach().numpy(), X)
    steps = {"n_steps": 4}
    check(IntegratedGradients, IntegratedGradients(model).attribute(X, target=Y, **steps), attribute_kwargs=steps)
    plain = partial(IntegratedGradients, multiply_by_inputs=False)
    check(plain, plain(model).attribute(X, target=Y))
    check(partial(IntegratedGradients, n_steps=4), IntegratedGradients(model).attribute(X, target=Y, **steps))
    check(LayerGradCam, LayerGradCam(model, model.net[0]).attribute(X, target=Y), layer="net.0")
    check(DeepLift, DeepLift(model).attribute(X.clone().requires_grad_(), target=Y))
    at_layer = LayerGradientXActivation(model, model.net[1]).attribute(X, target=Y).abs().mean(1)
    check("input_x_gradient", at_layer, layer="net.1")
    check(LayerGradientXActivation, at_layer, layer="net.1")


def test_float16_autocast_does_not_flush_a_captum_explainers_gradients():
    model = Model()
    model.net[7].weight.data *= 1e-3
    model.net[5].weight.data *= 1e-3
    model.net[0].weight.data *= 1e-2
    for explainer in ("saliency", Saliency):
        found = validate([SparsenessCallback(explainer)], model, plugins=[MixedPrecision("16-mixed", "cpu")])
        assert found == close(validate([SparsenessCallback()], model), 5e-3)
    with pytest.raises(RuntimeError, match="16-mixed"):
        validate([SparsenessCallback(Saliency)], precision="16-true")


def token_model():
    def call(net, input_ids, attention_mask):
        return net[1]((net[0](input_ids).tanh() * attention_mask[..., None]).sum(1))

    return Wrapped(nn.ModuleList([nn.Embedding(20, 4), nn.Linear(4, 2)]), call)


def token_loader(ids, padding):
    mask = nn.functional.pad(torch.ones_like(ids), padding)
    batch = {"input_ids": nn.functional.pad(ids, padding), "attention_mask": mask, "labels": Y[:6] % 2}
    return DataLoader([batch], batch_size=None)


@pytest.mark.parametrize(
    ("explainer", "options"),
    [
        ("input_x_gradient", {"layer": "net.0"}),
        ("saliency", {"layer": "net.0", "unpack": lambda b: ((b["input_ids"], b["attention_mask"]), b["labels"])}),
        (LayerIntegratedGradients, {"layer": "net.0"}),
        (FeatureAblation, {}),
    ],
)
def test_padding_changes_nothing_for_a_token_model(explainer, options):
    model, ids = token_model(), torch.randint(1, 20, (6, 5))
    metrics = {"sparseness": em.Sparseness(), "all": em.Complexity(channel_dim=None), "in": em.Insertion(baseline=0)}
    metrics |= {"wrapped": MinMaxMetric(em.Sparseness()), "density": 1 - em.Sparseness()}
    callback = AttributionCallback(metrics, explainer, **options)
    padded, plain = (validate([callback], model, token_loader(ids, padding)) for padding in [(0, 3), (0, 0)])
    assert padded == close(plain)
    assert plain["val/sparseness"] == close(plain["val/wrapped/raw"]) == 1 - plain["val/density"]


def test_one_value_per_token():
    def by_hand(model, inputs, target):
        seen = []
        with model.net[0].register_forward_hook(lambda _, args, output: seen.append(output)):
            chosen = model(**inputs).gather(1, target[:, None])
        return seen[0] * torch.autograd.grad(chosen.sum(), seen[0])[0]

    model, ids = token_model(), torch.randint(1, 20, (6, 5))
    vectors = model.net[0](ids).detach()
    maps = vectors * reference.gradients(lambda e: model.net[1](e.tanh().sum(1)), vectors, Y[:6] % 2)
    for callback in (SparsenessCallback("input_x_gradient", layer="net.0"), SparsenessCallback(by_hand)):
        assert validate([callback], model, token_loader(ids, (2, 0))) == logs_gini(maps.abs().mean(2))


def test_baselines_follow_the_precision():
    options = {"baselines": torch.ones(1, 1, 6, 6), "n_steps": 4}
    found = validate([SparsenessCallback(IntegratedGradients, attribute_kwargs=options)], precision="64-true")
    assert found == logs_gini(IntegratedGradients(Model().eval()).attribute(X, target=Y, **options))


@pytest.mark.parametrize("explainer", ["saliency", Saliency])
def test_a_model_with_two_inputs(explainer):
    model = Wrapped(Model().net, lambda net, left, right: net(torch.cat([left, right], 2)[:, None]))
    halves = [{"left": x[0, :, :2], "right": x[0, :, 2:], "label": y} for x, y in zip(X, Y, strict=True)]
    callback = AttributionCallback({"sparseness": em.Sparseness(), "deletion": em.Deletion(steps=3)}, explainer)
    found = validate([callback], model, DataLoader(halves, batch_size=4))
    assert found == close({key: expected(Model())[key] for key in ("val/sparseness", "val/deletion")})


def test_an_integer_column_is_a_feature():
    def call(net, numbers, codes, sample_weights):
        return net[1](torch.cat([numbers, net[0](codes)], 1).sin())

    model = Wrapped(nn.ModuleList([nn.Embedding(4, 2), nn.Linear(8, 3)]), call)
    numbers, codes = X[:, 0, 0].clone(), Y + 1
    data = DataLoader([((numbers, codes, torch.rand(23)), Y)], batch_size=None)
    ablated = FeatureAblation(lambda *xs: model(*xs, None)).attribute((numbers, codes), target=Y)
    assert validate([SparsenessCallback(FeatureAblation)], model, data) == logs_gini(torch.column_stack(ablated))
    with pytest.raises(ValueError, match=r"embeds some of its columns.*`features`"):
        validate([SparsenessCallback(Saliency)], model, data)
    with pytest.raises(ValueError, match=r"uses input 'counts', whose integers.*`features`"):
        em.explain(lambda numbers, counts: numbers * counts[:, None], (numbers, codes))
    for explainer in ("saliency", Saliency):
        maps = Saliency(model).attribute(numbers, Y, additional_forward_args=(codes, None))
        assert validate([SparsenessCallback(explainer, features=[0])], model, data) == logs_gini(maps)


def test_a_run_probes_once_and_leaves_the_metrics_settings_alone():
    class Watchful(em.Sparseness):
        def update(self, attributions, mask=None):
            assert (self.channel_dim, self.options["channel_dim"]) == ("auto", (1,))
            super().update(attributions, mask)

    model, rows = Model(), []
    model.net[0].register_forward_pre_hook(lambda _, args: rows.append(len(args[0]) * torch.is_grad_enabled()))
    validate([AttributionCallback({"s": Watchful()}, layer="net.1")], model)
    assert list(filter(None, rows)) == [2, 2, 4, 4, 4, 4, 4, 3]


class Recorder(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("right", torch.tensor(0), "sum")
        self.add_state("area", torch.tensor(0), "sum")

    def update(self, attributions, model, inputs, labels, target, regions):
        self.right += (model(inputs).argmax(1) == labels).sum() * torch.equal(labels, target)
        self.area += regions.sum()
        attributions.zero_()

    def compute(self):
        return {"right": self.right, "area": self.area}


def test_one_explanation_feeds_every_metric():
    calls, model, maps = [], Model().eval(), input_gradients(Model()).float()

    def explain(model, inputs, target):
        calls.append(len(inputs))
        return Saliency(model).attribute(inputs, target=target, abs=False)

    metrics = {"mine": Recorder(), "mean": MeanMetric(), "complexity": em.Complexity(), "point": em.PointingGame()}
    metrics |= {"rank": em.RelevanceRankAccuracy(), "in": em.Insertion(model), "out": em.Deletion(model.net)}
    found = validate([AttributionCallback(metrics, explain)], model, loader())
    wanted = {
        "mine/right": (model(X).argmax(1) == Y).sum(),
        "mine/area": REGIONS.sum(),
        "mean": maps.mean(),
        "complexity": fn.complexity(maps),
        "point": fn.pointing_game(maps, REGIONS),
        "rank": fn.relevance_rank_accuracy(maps, REGIONS),
        "in": fn.insertion(model, maps, X, Y),
        "out": fn.deletion(model, maps, X, Y),
    }
    assert found == close({f"val/{key}": float(value) for key, value in wanted.items()})
    assert sum(calls) == len(X)
    torch.testing.assert_close(metrics["out"].curve(), fn.perturbation_curves(model, maps, X, Y).mean(0))


def test_forward_and_unpack_cover_other_modules_and_batches():
    class Headless(L.LightningModule):
        def validation_step(self, batch, batch_idx):
            pass

    model = Headless()
    model.net = Model().net
    data = DataLoader([{"image": x, "y": y, "file": "a.png"} for x, y in zip(X, Y, strict=True)], batch_size=4)
    with pytest.raises(TypeError, match=r"no `forward` method.*forward=lambda"):
        validate([SparsenessCallback()], model)
    with pytest.raises(TypeError, match=r"does not take a mapping.*`unpack`"):
        validate([SparsenessCallback()], Idle(), data)
    how = {"forward": lambda module, x: module.net(x), "unpack": lambda batch: (batch["image"], batch["y"])}
    metrics = {"sparseness": em.Sparseness(), "deletion": em.Deletion(steps=3)}
    ours = [AttributionCallback(metrics, **how), TCAVCallback("net.1", CONCEPTS, NEGATIVES, targets=range(3), **how)]
    assert validate(ours, model, data) == close({k: v for k, v in expected(Model()).items() if k != "val/mass"})


@pytest.mark.parametrize(
    ("make", "data", "message"),
    [
        (SparsenessCallback, loader(), "unpack=lambda"),
        (SparsenessCallback, DataLoader(X), 'target="prediction"'),
        (SparsenessCallback, DataLoader(TensorDataset(X, torch.ones(23, 3))), "several `labels`"),
        (SparsenessCallback, DataLoader(TensorDataset(X.long(), Y)), "layer='embeddings'"),
        (lambda: SparsenessCallback("gradcam"), None, "'saliency', 'input_x_gradient'"),
        (lambda: SparsenessCallback(NoiseTunnel), None, "Pass a function"),
        (lambda: SparsenessCallback(partial(DeepLift, return_convergence_delta=True)), None, "Leave it out"),
        (lambda: AttributionCallback({"a": MinMaxMetric(em.Deletion())}), None, "Pass them bare"),
        (lambda: SparsenessCallback(target=True), None, "'label', 'prediction'"),
        (lambda: SparsenessCallback(target=3), None, "out of range"),
        (lambda: SparsenessCallback(Saliency, layer="net.1"), None, "Captum layer method"),
        (lambda: SparsenessCallback(lambda model, inputs, target: inputs[0]), None, "a row per sample"),
        (lambda: AttributionCallback({"a": em.PointingGame()}), None, "third item"),
        (lambda: AttributionCallback({"a": em.Sparseness(reduction="none")}), None, "cannot be logged"),
        (lambda: AttributionCallback(dict.fromkeys("ab", em.Sparseness())), None, "clone"),
    ],
)
def test_refusals(make, data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        validate([make()], Idle(), data)
