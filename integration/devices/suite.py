"""The metrics, the study and the callbacks on an accelerator. Two ranks are in ../distributed."""

import copy
import io
from functools import partial

import pytest
import torch
from captum.attr import Saliency
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import LlamaConfig, LlamaForCausalLM

import explainmetrics as em
from explainmetrics import functional as fn
from explainmetrics.callbacks import AttributionCallback, SparsenessCallback, TCAVCallback
from integration.devices import chosen
from integration.devices.chosen import DEVICE, SECOND, trainer_options, waits
from tests.support.metric_cases import CASES, CAVS, MAPS, REGIONS
from tests.support.texts import SIZES, TEXTS, chat_tokenizer
from tests.support.trainers import (
    CONCEPTS,
    NEGATIVES,
    Model,
    Wrapped,
    X,
    Y,
    callbacks,
    close,
    expected,
    loader,
    validate,
)

TF32 = 5e-3  # a device convolves with 10 bits of mantissa, and the CPU with 23
every = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
without_mps = pytest.mark.skipif(chosen.NAME == "strict-mps", reason="MPS adds 64-bit numbers on the CPU")


def moved(*items):
    return [copy.deepcopy(x).to(DEVICE) if hasattr(x, "to") else x for x in items]


def make(case, **options):
    if isinstance(case.make, partial):
        return case.make.func(*moved(*case.make.args), **case.make.keywords, **options)
    return case.make(**options)


@every
@pytest.mark.parametrize("home", [DEVICE, torch.device("cpu")], ids=["moved", "left on the CPU"])
def test_the_contract(case, home):
    metric, other, wanted = make(case).to(home), make(case).to(home), case.function(*case.data)
    torch.testing.assert_close(metric(*moved(*case.rows(slice(9)))).cpu(), case.function(*case.rows(slice(9))))
    with pytest.raises(ValueError, match="shape"):
        metric(*moved(case.data[0][0], *case.data[1:]))
    with torch.inference_mode():
        other.update(*moved(*case.rows(slice(9, None))))
        other.update(*moved(*case.rows(slice(0))))
    metric.merge_state(other.clone())
    assert all((state.device, state.dtype) == (home, torch.long) for state in metric.metric_state.values())
    torch.testing.assert_close(metric.compute().cpu(), wanted)
    metric.persistent(True)
    on_cpu = case.make()
    on_cpu.load_state_dict(metric.state_dict())
    torch.testing.assert_close(on_cpu.compute(), wanted)


def test_a_pickled_metric_loads_without_its_device():
    metric = em.Sparseness().to(DEVICE)
    metric.update(*moved(MAPS[:9]))
    torch.save(metric, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)
    loaded.update(MAPS[9:])
    assert loaded.device.type == "cpu"
    torch.testing.assert_close(loaded.compute(), fn.sparseness(MAPS))


@without_mps
def test_sparseness_is_exact_for_any_batching_and_never_waits():
    x, mask = moved(torch.randn(9, 3, 60, 61), (torch.rand(9, 60, 61) < 0.9).long())
    whole, pieces = em.Sparseness().to(DEVICE), em.Sparseness().to(DEVICE)
    with waits() as found:
        whole.update(x, mask)
        for rows in (slice(1), slice(1, None)):
            pieces.update(x[rows], mask[rows])
    assert found == []
    assert whole.compute().item() == pieces.compute().item() == close(fn.sparseness(x.cpu(), mask=mask.cpu()).item())


@pytest.mark.parametrize("nan_strategy", ["propagate", "ignore"])
def test_bad_masks_and_regions_raise_as_on_the_cpu(nan_strategy):
    maps, regions = moved(MAPS, REGIONS * 255)
    for metric, arguments in [
        (em.Sparseness(nan_strategy=nan_strategy), ((maps, maps), (None, regions))),
        (em.PointingGame(nan_strategy=nan_strategy), (maps, regions)),
    ]:
        metric.to(DEVICE).update(*arguments)
        with pytest.raises(ValueError, match="boolean or 0/1"):
            metric.compute()
        metric.reset()
        with pytest.raises(ValueError, match="boolean or 0/1"):
            metric(*arguments)
        assert metric(maps, regions > 0).isfinite()
    assert fn.sparseness((maps, maps), mask=(None, regions), reduction="none").isnan().all()


@pytest.mark.parametrize("solver", ["pattern", "logistic"])
@pytest.mark.parametrize("features", [8, 500])
def test_cavs_stay_on_the_device(solver, features):
    a, b = torch.randn(2, 40, features)
    found = em.fit_cavs({"a": a.to(DEVICE)}, b.to(DEVICE), solver=solver).vectors
    assert found.device == DEVICE
    torch.testing.assert_close(found.cpu(), em.fit_cavs({"a": a}, b, solver=solver).vectors)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pool": "mean", "solver": "logistic"},
        {"concepts": None, "negatives": None, "cavs": torch.eye(80).double()[:3]},
    ],
)
def test_the_study(options):
    options = {"concepts": CONCEPTS, "negatives": NEGATIVES, "data": (X, Y), "targets": [0, 2], **options}
    found, wanted = (em.run_tcav(model, "net.1", **options) for model in (Model().to(DEVICE), Model()))
    for ours, theirs in zip(found.rows, wanted.rows, strict=True):
        assert (ours.score, ours.magnitude, ours.effect) == close((theirs.score, theirs.magnitude, theirs.effect), TF32)


def test_float64_cavs_in_a_metric():
    metric = em.TCAVScore(None, CAVS.double()).to(DEVICE)
    assert torch.equal(metric(gradients=MAPS.to(DEVICE)).cpu(), em.TCAVScore(None, CAVS)(gradients=MAPS))


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-4), ("16-mixed", 0.05), ("bf16-mixed", 0.05)])
def test_callbacks(precision, tolerance):
    found = validate(callbacks(log_figures=True), data=loader(), **trainer_options(precision))
    smooth = {key: value for key, value in expected(Model()).items() if "tcav_p" not in key}
    effects = {key: smooth.pop(key) for key in list(smooth) if "tcav_effect" in key}
    assert {key: found[key] for key in smooth} == close(smooth, tolerance)
    assert {key: found[key] for key in effects} == close(effects, max(tolerance, 2**-10))  # TF32's precision


def test_an_explainer_that_returns_numpy():
    def explain(model, inputs, target):
        return Saliency(model).attribute(inputs, target).numpy(force=True)

    metrics = {"sparseness": em.Sparseness(), "mass": em.RelevanceMassAccuracy(), "deletion": em.Deletion(steps=3)}
    found = validate([AttributionCallback(metrics, explain)], data=loader(), **trainer_options())
    assert found == close({key: expected(Model())[key] for key in found}, 1e-4)


@pytest.mark.parametrize("make_callbacks", [lambda: [SparsenessCallback()], lambda: callbacks()[1:], callbacks])
def test_wrong_labels_raise(make_callbacks):
    data = DataLoader(TensorDataset(X, Y + 1, X[:, 0] > 0), batch_size=4)
    ours = make_callbacks()
    if isinstance(ours[0], SparsenessCallback):
        data = DataLoader(TensorDataset(X, Y + 1), batch_size=4)
    with pytest.raises(ValueError, match="Number them 0 to 2"):
        validate(ours, data=data, **trainer_options())


class CountWaits:
    """Wraps callbacks' batch hooks, and notes the waits of each batch."""

    def __init__(self):
        self.per_batch = []

    def wrap(self, callback):
        hook = callback.on_validation_batch_start

        def counted(trainer, module, batch, number, *args):
            with waits() as found:
                hook(trainer, module, batch, number, *args)
            self.per_batch += [[]] * (number + 1 - len(self.per_batch))
            self.per_batch[number] = self.per_batch[number] + found

        callback.on_validation_batch_start = counted
        return callback


def tcav(**options):
    return TCAVCallback("net.1", CONCEPTS, NEGATIVES, targets=[0, 2], **options)


@without_mps
@pytest.mark.parametrize(
    ("make_callbacks", "most"),
    [
        (lambda: [SparsenessCallback()], 0),
        (lambda: [SparsenessCallback("input_x_gradient", layer="net.1", target="prediction")], 0),
        (lambda: [tcav()], 1),
        (lambda: [tcav(pool="mean")], 1),
        (lambda: [SparsenessCallback(), tcav()], 0),
    ],
)
def test_waits_per_batch(make_callbacks, most):
    counter, data = CountWaits(), DataLoader(TensorDataset(X, Y.where(torch.arange(23) != 9, -100)), batch_size=4)
    validate([counter.wrap(callback) for callback in make_callbacks()], data=data, **trainer_options())
    assert len(counter.per_batch) == 6
    assert [found for found in counter.per_batch[1:] if len(found) > most] == []  # the first batch probes and fits


def test_augmentations_on_the_device_follow_the_seed():
    class Noisy(Model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            seen.append(torch.randn_like(batch[0]))
            return batch[0] + seen[-1], batch[1]

    def cavs(seed, state):
        seen.clear()
        torch.manual_seed(state)
        sets = [TensorDataset(x, torch.zeros(len(x))) for x in (CONCEPTS["bright"], NEGATIVES)]
        callback = TCAVCallback("net.1", {"a": sets[0]}, sets[1], targets=[0], seed=seed, batch_size=6)
        validate([callback], Noisy(), **trainer_options())
        assert len({noise.flatten()[0].item() for noise in seen if len(noise) == 6}) >= 6  # no batch repeats another's
        return callback.report.cavs["net.1"].vectors

    seen = []
    assert torch.equal(cavs(seed=0, state=1), cavs(seed=0, state=2))
    assert not torch.equal(cavs(seed=0, state=1), cavs(seed=1, state=1))


@pytest.mark.skipif(not chosen.IS_STAND_IN, reason="only the stand-in records this")
def test_the_devices_generator_is_not_set_when_nothing_draws_from_it():
    model = Model().to(DEVICE)
    chosen.device.RESEEDED.clear()
    em.run_tcav(model, "net.1", {"a": TensorDataset(X + 1)}, NEGATIVES, (X, Y), targets=[0])
    assert chosen.device.RESEEDED == []


def test_a_recurrent_layer_is_differentiated_in_eval_mode():
    net, x = nn.Sequential(nn.Identity(), nn.LSTM(4, 3, batch_first=True)), torch.randn(5, 6, 4)
    how = {"forward": lambda net, x: net(x)[0][:, -1].softmax(1)}
    on_cpu = em.layer_gradients(net, "0", x, **how)
    torch.testing.assert_close(em.layer_gradients(net.to(DEVICE), "0", x, **how).cpu(), on_cpu)


def test_padded_text():
    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.out = nn.Embedding(9, 4, padding_idx=0), nn.Linear(4, 3)

        def forward(self, input_ids, attention_mask):
            return self.out((self.embed(input_ids).sin() * attention_mask[..., None]).sum(1))

    def run(**options):
        metrics = {"sparseness": em.Sparseness(), "deletion": em.Deletion()}
        study = TCAVCallback("net.embed", cavs=torch.eye(4), targets=[0], pool="last")
        return validate([AttributionCallback(metrics, layer="net.embed"), study], Wrapped(net), data, **options)

    net, ids = Text(), torch.randint(1, 9, (6, 5)).tril()
    data = DataLoader([{"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": Y[:6]}], batch_size=None)
    assert run(**trainer_options()) == close(run(), 1e-5)


def test_a_table_with_every_kind_of_explainer_and_baseline():
    metrics = {
        "road": em.RelevanceGain(baseline="impute", steps=[0.3, 0.6]),
        "patches": em.Infidelity(segments=2, num_draws=3),
        "noise": em.Infidelity(noise=0.1, num_draws=3),
        "boxes": em.PointingGame(tolerance=1),
        "sensitivity": em.MaxSensitivity(num_draws=1),
        "weights": em.ParameterRandomisation(),
    }
    explainers = ["saliency", ("integrated_gradients", {"n_steps": 2}), "grad_cam"]
    data = X[:6], Y[:6], torch.tensor([[1, 1, 3, 4]] * 6)
    found, wanted = (em.evaluate(model, data, metrics, explainers) for model in (Model().to(DEVICE), Model()))
    torch.testing.assert_close(found.scores, wanted.scores, rtol=0, atol=4 * TF32, equal_nan=True)  # ranks may swap


def test_an_explainer_that_draws_on_the_device_follows_the_seed():
    model = Model().to(DEVICE)
    first, again, other = (em.explain(model, X[:4], "smoothgrad", seed=seed, batch_size=2) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("layer", ["net.1", "net.2"], ids=["signed", "non-negative"])
def test_discovery(layer):
    models = Model().to(DEVICE), Model()
    found, wanted = (em.discover_concepts(model, layer, (X, Y), target=0, n_concepts=3) for model in models)
    torch.testing.assert_close(found.importance, wanted.importance, atol=1e-3, rtol=0)
    assert found.maps(X).device == em.concept_maps(models[0], layer, found.cavs, X).device == DEVICE
    assert len(found.plot()[1]) == 3


@without_mps
def test_imputed_copies_are_solved_together():
    metric, data = em.Deletion(Model().to(DEVICE), baseline="impute").to(DEVICE), moved(X, X, Y)
    metric.update(*data)
    with waits() as found:
        metric.update(*data)
    assert len(found) <= 20


@without_mps
@pytest.mark.parametrize("as_function", [False, True])
def test_tcav_score_waits_once_per_update(as_function):
    head, x = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2)).to(DEVICE), torch.randn(20, 6).to(DEVICE)
    metric = em.TCAVScore(head.forward if as_function else head, torch.eye(6).to(DEVICE)).to(DEVICE)
    metric.update(x)
    with waits() as found:
        metric.update(x)
    assert len(found) <= 1


def test_rounding_in_front_of_an_instance_norm_is_no_gradient():
    layers = nn.Conv2d(1, 8, 3), nn.Conv2d(8, 8, 1), nn.InstanceNorm2d(8), nn.Tanh(), nn.Flatten(), nn.Linear(128, 3)
    with pytest.warns(UserWarning, match="gradient there is zero"):
        report = em.run_tcav(nn.Sequential(*layers).to(DEVICE), "0", CONCEPTS, NEGATIVES, X, targets=[0], pool="mean")
    assert not any(row.significant for row in report.rows)


class Split(nn.Module):
    """As `device_map` spreads a model: its output comes back to the inputs' device."""

    def __init__(self, net, first, second):
        super().__init__()
        net = copy.deepcopy(net)
        self.early, self.late, self.places = net[:1].to(first), net[1:].to(second), (first, second)

    def forward(self, x):
        return self.late(self.early(x).to(self.places[1])).to(self.places[0])


@without_mps
@pytest.mark.parametrize("pool", [None, "mean"])
def test_a_model_on_two_devices(pool):
    def measure(model):
        options = {"targets": [0, 2], "pool": pool, "impact": True}
        report = em.run_tcav(model, ["early.0", "late.1"], CONCEPTS, NEGATIVES, (X, Y), **options)
        fixed = em.run_tcav(model, "late.1", None, None, (X, Y), cavs=report.cavs["late.1"], targets=[0], pool=pool)
        explainers = {"input": "saliency", "cam": "grad_cam", "layer": ("input_x_gradient", {"layer": "late.1"})}
        metrics = [em.Sparseness(), em.Deletion(), em.RelevanceMassAccuracy(), em.MaxSensitivity(num_draws=2)]
        table = em.evaluate(model, (X, Y, X[:, 0] > 0), [*metrics, em.ParameterRandomisation()], explainers)
        found = em.discover_concepts(model, "late.2", (X, Y), target=0, n_concepts=3)
        assert found.maps(X).isfinite().all()
        rows = [x for row in (*report.rows, *fixed.rows) for x in (row.score, row.magnitude, row.impact)]
        return [*rows, *table.means().values(), *found.importance.tolist()]

    net = Model().net
    assert measure(Split(net, DEVICE, SECOND)) == close(
        measure(Split(net, DEVICE, DEVICE)), 0.02 * (SECOND.type == "cpu") + 1e-5
    )


def test_a_packed_sequence_gets_its_lengths_on_the_cpu():
    class Packing(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.LSTM(4, 3, batch_first=True)

        def forward(self, x, lengths):
            return self.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))[1][0][0]

    model, data = Packing(), ((torch.randn(5, 6, 4), torch.tensor([6, 2, 4, 3, 6])), Y[:5])
    wanted = em.evaluate(model, data, em.Sparseness()).means()
    assert em.evaluate(model.to(DEVICE), data, em.Sparseness()).means() == close(wanted, 1e-3)


def test_boxes_from_numpy():
    data = X, Y, torch.tensor([[1, 1, 3, 4]] * 23).double().numpy()
    found, wanted = (em.evaluate(x, data, em.RelevanceMassAccuracy()).means() for x in (Model().to(DEVICE), Model()))
    assert found == close(wanted, 1e-3)


@pytest.mark.filterwarnings("error:Some examples")
def test_a_run_with_given_maps_on_the_device_is_resumed_and_compared_with_the_cpus():
    def run(model, data, **options):
        explainers = {"live": "saliency", "given": (X**2).numpy()}
        return em.evaluate(model, data, [em.Sparseness(), em.Deletion(steps=2)], explainers, progress=False, **options)

    first, again = (run(*moved(Model()), tuple(moved(X, Y)), resume="run.json") for _ in range(2))
    assert again.to_html() == first.to_html()
    assert max(abs(row.difference) for row in again.against(run(Model(), (X, Y))).rows) < TF32


def test_edits_removal_explainers_and_losses():
    def run(model, x, y):
        metrics = {"edit": em.EditEffect(torch.sin, measure="flips"), "f1": em.TokenF1(k=3), "s": em.Sparseness()}
        result = em.evaluate(model, (x, y, x[:, 0] > 0), metrics, ["occlusion", "kernel_shap"], controls=False)
        loss = em.explain(model, x, "grad_cam", target=y, create_graph=True).square().mean()
        loss = loss + em.concept_penalty(model, "net.1", torch.ones(1, 80), x, y)
        loss.backward()
        return [*result.means().values(), loss.item(), model.net[0].weight.grad.norm().item()]

    assert run(*moved(Model()), *moved(X, Y)) == close(run(Model(), X, Y), 0.02)


@pytest.mark.parametrize("has_answers", [False, True])
def test_an_answer_and_its_words(has_answers):
    tokenizer = chat_tokenizer()
    net = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **SIZES))
    data = {
        "prompt": TEXTS,
        **({"answer": TEXTS[::-1]} if has_answers else {}),
        "regions": [["."], "dog", "far", "mat"],
    }
    options = {"forward": em.Answer(tokenizer, max_new_tokens=2), "layer": "model.embed_tokens", "controls": False}
    wanted = em.evaluate(net, data, [em.Comprehensiveness(), em.TokenF1()], **options).means()
    found = em.evaluate(net.to(DEVICE), data, [em.Comprehensiveness(), em.TokenF1()], **options).means()
    assert found == close(wanted, TF32)
