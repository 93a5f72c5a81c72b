import contextlib
import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torchmetrics.wrappers import ClasswiseWrapper

import explainmetrics as em
from explainmetrics import CAVs, TCAVScore
from explainmetrics.functional import concept_sensitivity, tcav_score
from tests.support import reference
from tests.support.metric_cases import CAVS, INPUTS, LABELS, MODEL

PER_CLASS = torch.stack([reference.tcav(MODEL, INPUTS[k == LABELS], CAVS, k) for k in range(3)]).float()


def named(x):
    out = MODEL(x)
    return {"a": out[:, 0], "colour": out[:, 1:], "nested": {"b": out[:, 2:]}}


def test_the_sensitivity_is_a_directional_derivative():
    head, x, cavs = copy.deepcopy(MODEL).double(), INPUTS.double(), CAVS.double()
    slopes = (head(x[:, None] + 1e-6 * cavs) - head(x[:, None] - 1e-6 * cavs))[..., 2] / 2e-6
    torch.testing.assert_close(concept_sensitivity(x, head, cavs, 2), slopes)


@pytest.mark.parametrize(
    ("head", "target"),
    [
        (MODEL, np.int64(2)),
        (MODEL, torch.tensor(2)),
        (MODEL, -1),
        (lambda x: MODEL(x)[:, 2], 7),
        (lambda x: {"logits": MODEL(x), "hidden": x}, 2),
        (lambda x: {"c": MODEL(x)[:, 2]}, "c"),
        (named, ("colour", 1)),
        (named, ("nested", "b")),
    ],
)
def test_target_forms(head, target):
    expected = reference.tcav(MODEL, INPUTS, CAVS, 2).float()
    torch.testing.assert_close(tcav_score(INPUTS, head, CAVS, target), expected)
    torch.testing.assert_close(TCAVScore(head, CAVS, target)(INPUTS), expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"target": True}, TypeError, "must be an integer"),
        ({"target": "a"}, TypeError, "column index"),
        ({"target": 3}, ValueError, "use 0 to 2"),
        ({"target": "colour", "head": named}, ValueError, "categorical"),
        ({"target": "z", "head": named}, ValueError, "'a', 'colour'"),
        ({"head": lambda x: (MODEL(x), x)}, TypeError, "just the logits"),
        ({"head": lambda x: MODEL(x.detach())}, ValueError, "No gradient reaches"),
        ({"head": lambda x: MODEL(x)[:1]}, ValueError, "one row per sample"),
        ({"cavs": CAVS[:, :5]}, ValueError, "differ in their features"),
        ({"cavs": CAVS.view(6, 4, 3), "embeddings": INPUTS.view(-1, 3, 4)}, ValueError, "differ in their features"),
        ({"cavs": CAVS * 0}, ValueError, "zero or not finite"),
        ({"cavs": CAVS / 0}, ValueError, "zero or not finite"),
        ({"embeddings": INPUTS[:0]}, ValueError, "empty batch"),
        ({"labels": LABELS + 1}, ValueError, "Number them 0 to 2"),
        ({"labels": LABELS / 2}, ValueError, "soft labels"),
        ({"num_classes": 3}, ValueError, "pass `labels`"),
        ({"num_classes": 4, "labels": LABELS}, ValueError, "scores 3 classes"),
    ],
)
def test_refusals(changes, error, message):
    with pytest.raises(error, match=message):
        tcav_score(**{"embeddings": INPUTS, "head": MODEL, "cavs": CAVS, **changes})


@pytest.mark.parametrize("labels", [LABELS, LABELS[:, None].float(), LABELS.tolist(), torch.eye(3)[LABELS]])
def test_labels(labels):
    torch.testing.assert_close(TCAVScore(MODEL, CAVS, -1)(INPUTS, labels), PER_CLASS[2])
    torch.testing.assert_close(TCAVScore(MODEL, CAVS, num_classes=3)(INPUTS, labels), PER_CLASS)
    own = reference.gradients(MODEL, INPUTS, LABELS)
    torch.testing.assert_close(TCAVScore(None, CAVS, 2)(gradients=own, labels=labels), PER_CLASS[2])
    torch.testing.assert_close(TCAVScore(None, CAVS, num_classes=3)(gradients=own, labels=labels), PER_CLASS)


def test_multi_label_and_missing_classes():
    labels = torch.stack([LABELS < 2, LABELS > 0, LABELS > 5], dim=1)
    scores = TCAVScore(MODEL, CAVS, num_classes=3)(INPUTS, labels)
    for k in (0, 1):
        torch.testing.assert_close(scores[k], reference.tcav(MODEL, INPUTS[labels[:, k]], CAVS, k).float())
    assert scores[2].isnan().all()
    ignored = TCAVScore(MODEL, CAVS, num_classes=3)(INPUTS, LABELS.where(LABELS > 0, -100))
    torch.testing.assert_close(ignored, PER_CLASS.where(torch.arange(3)[:, None] > 0, torch.nan), equal_nan=True)


def test_a_single_output_is_the_logit_of_label_one():
    def head(x):
        return MODEL(x)[:, 1]

    torch.testing.assert_close(tcav_score(INPUTS, head, CAVS, labels=LABELS == 1), PER_CLASS[1])
    against = 1 - reference.tcav(MODEL, INPUTS[LABELS != 1], CAVS, 1).float()
    both = tcav_score(INPUTS, head, CAVS, labels=LABELS == 1, num_classes=2)
    torch.testing.assert_close(both, torch.stack([against, PER_CLASS[1]]))


def test_per_class_scores_take_one_backward_pass():
    passes = []

    def head(x):
        x.register_hook(passes.append)
        return MODEL(x)

    metric = TCAVScore(head, CAVS, num_classes=3)
    for _ in range(3):
        metric(INPUTS, LABELS)
    assert [len(gradient) for gradient in passes] == [2, 2] + [len(INPUTS)] * 3  # the probe comes once, on two rows


def test_minus_the_loss_gives_the_original_implementations_score():
    x, labels = INPUTS.clone().requires_grad_(), torch.ones(len(INPUTS), dtype=torch.long)
    (gradients,) = torch.autograd.grad(nn.functional.cross_entropy(MODEL(x), labels), x)
    original = (gradients @ CAVS.T < 0).float().mean(0)
    ours = tcav_score(INPUTS, lambda x: -nn.functional.cross_entropy(MODEL(x), labels, reduction="none"), CAVS)
    torch.testing.assert_close(ours, original)
    assert not torch.allclose(ours, tcav_score(INPUTS, MODEL, CAVS, 1))


@given(gradient_power=st.integers(-120, 120), cav_power=st.integers(-120, 120))
def test_scale_does_not_matter_and_zero_is_not_positive(gradient_power, cav_power):
    gradients = torch.tensor([[1.0, 1, 1], [1, 1, 0], [0, 0, 0], [0, 0, 1]]) * 2.0**gradient_power
    assert TCAVScore(None, torch.tensor([[1.0, 2, -3]]) * 2.0**cav_power)(gradients=gradients) == 0.25


def test_autocast_does_not_reach_the_dot_product():
    with torch.autocast("cpu", torch.bfloat16):
        assert TCAVScore(None, torch.tensor([[1.0, -1.0]]))(gradients=torch.tensor([[1.001, 1.0]])) == 1


def test_a_nan_sample_is_not_scored_by_its_finite_gradient():
    assert tcav_score(torch.tensor([[torch.nan], [1.0]]), nn.Linear(1, 1), torch.ones(1, 1)).isnan()


def test_a_module_head_runs_in_eval_mode_and_is_left_alone():
    head = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(12), nn.Dropout().eval(), nn.Linear(12, 2))
    x, metric = INPUTS.clone(), TCAVScore(head, CAVS)
    metric.persistent(True)
    found = metric.eval()(x)
    assert [m.training for m in head] == [True, True, False, True]
    assert all(p.grad is None and p.requires_grad for p in head.parameters())
    assert (list(metric.state_dict()), list(metric.parameters())) == (["positives", "num_scored", "num_nan"], [])
    assert torch.equal(x, INPUTS)
    torch.testing.assert_close(found, reference.tcav(lambda x: head.eval()(x.clone()), INPUTS, CAVS, 0).float())


def test_a_clone_scores_the_live_head_and_a_copied_model_its_own():
    head, x = nn.Linear(1, 1), torch.ones(1, 1)
    parent = nn.ModuleDict({"metric": TCAVScore(nn.Sequential(head), x), "head": head})
    nn.init.ones_(head.weight)
    clone, twin = parent["metric"].clone(), copy.deepcopy(parent)
    nn.init.constant_(head.weight, -1)
    assert (clone(x), twin["metric"](x)) == (0, 1)


def test_shapes():
    grid = nn.Sequential(nn.Flatten(), MODEL)
    for cavs in (CAVS, CAVS.view(6, 3, 4)):
        assert torch.equal(tcav_score(INPUTS.view(-1, 3, 4), grid, cavs), tcav_score(INPUTS, MODEL, CAVS))
    assert (tcav_score(INPUTS, MODEL, CAVS[:1]).shape, TCAVScore(MODEL, CAVS[:1])(INPUTS).shape) == ((1,), ())
    wrapper = ClasswiseWrapper(TCAVScore(MODEL, CAVS[:2]), labels=["a", "b"])
    assert list(wrapper(INPUTS).values()) == tcav_score(INPUTS, MODEL, CAVS[:2]).tolist()


class Probe(nn.Module):
    """Keeps its CAVs in a buffer and fits them in place, as pytorch-concepts' layer does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cavs", torch.zeros(6, 12))


@pytest.mark.parametrize(
    "change", [lambda x: x, lambda x: x.double(), copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_cavs_are_read_live_also_after_their_module_is_moved_or_copied(change):
    probe = Probe()
    parent = change(nn.ModuleDict({"probe": probe, "metric": TCAVScore(MODEL, probe.cavs, 1)}))
    with pytest.raises(ValueError, match="Fit them first"):
        parent["metric"].update(INPUTS)
    clone = parent["metric"].clone()
    for cavs in (CAVS, -CAVS.flip(0)):
        parent["probe"].cavs.copy_(cavs)
        for metric in (parent["metric"], clone):
            torch.testing.assert_close(metric(INPUTS), reference.tcav(MODEL, INPUTS, cavs, 1).float())


@pytest.mark.parametrize("order", [sorted, reversed])
def test_a_buffer_is_followed_whoever_else_holds_it_and_whichever_module_moves_first(order):
    probes = [Probe()]
    held = probes[0].cavs.copy_(CAVS)
    parts = {"metric": TCAVScore(MODEL, held, 1), "probe": probes[0]}
    nn.ModuleDict({name: parts[name] for name in order(parts)}).double()
    probes[0].cavs.neg_()
    torch.testing.assert_close(parts["metric"](INPUTS), reference.tcav(MODEL, INPUTS, -CAVS, 1).float())


def test_a_buffer_that_the_garbage_collector_cannot_see_is_refused():
    probe = Probe()
    gc.freeze()
    try:
        with pytest.raises(ValueError, match="Pass a function"):
            TCAVScore(MODEL, probe.cavs, 1)
        metric = TCAVScore(MODEL, CAVS.clone(), 1)
    finally:
        gc.unfreeze()
    torch.testing.assert_close(metric(INPUTS), reference.tcav(MODEL, INPUTS, CAVS, 1).float())


def test_a_slice_of_a_buffer_is_followed_and_a_tensor_with_two_names_is_refused():
    probe = Probe()
    metric = TCAVScore(MODEL, probe.cavs[2:5], 1)
    probe.double().cavs.copy_(CAVS)
    torch.testing.assert_close(metric(INPUTS), reference.tcav(MODEL, INPUTS, CAVS[2:5], 1).float())
    probe.register_buffer("initial", probe.cavs)
    with pytest.raises(ValueError, match="could mean either"):
        TCAVScore(MODEL, probe.cavs)


def test_vectors_that_no_module_holds_survive_a_cast():
    def built_from_a_variable():
        cavs = CAVS.clone()
        return TCAVScore(MODEL, cavs, 1).double()

    for metric in (built_from_a_variable(), TCAVScore(MODEL, CAVS.clone(), 1).double()):
        torch.testing.assert_close(metric(INPUTS), reference.tcav(MODEL, INPUTS, CAVS, 1).float())


def test_it_can_be_built_for_a_parents_init_and_keeps_no_variable_of_its_caller():
    class Parent(nn.ModuleList):
        def __init__(self):
            super().__init__([TCAVScore(None, torch.eye(2))])

    large = torch.zeros(10)
    parent, watched = Parent(), weakref.ref(large)
    del large
    assert watched() is None
    assert parent[0](gradients=torch.tensor([[1.0, -1.0]])).tolist() == [1, 0]


class Audited(nn.Module):
    """Replaces its CAVs when it fits them, and has none when it builds its metric."""

    def __init__(self):
        super().__init__()
        self.metric = TCAVScore(MODEL, self.current, 1)
        self.fitted = None

    def current(self):
        return self.fitted


@pytest.mark.parametrize("change", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_cavs_can_be_a_function(change):
    module = change(Audited())
    with pytest.raises(ValueError, match="no CAVs yet"):
        module.metric.update(INPUTS)
    module.fitted = CAVS
    torch.testing.assert_close(module.metric(INPUTS), reference.tcav(MODEL, INPUTS, CAVS, 1).float())
    module.fitted = CAVs(-CAVS[:2], torch.zeros(2), torch.ones(2), ["a", "b"])
    with pytest.raises(ValueError, match=r"Call `reset\(\)` first"):
        module.metric.update(INPUTS)
    module.metric.reset()
    module.metric.update(INPUTS)
    expected = reference.tcav(MODEL, INPUTS, -CAVS[:2], 1).tolist()
    assert module.metric.by_name() == pytest.approx(dict(zip("ab", expected, strict=True)))


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
def test_a_function_gives_a_metric_without_batches_its_concepts():
    assert TCAVScore(MODEL, lambda: CAVS).compute().shape == (6,)


def test_cavs_can_be_assigned():
    metric = TCAVScore(MODEL, None, 1)
    metric.persistent(True)
    with pytest.raises(ValueError, match="no CAVs yet"):
        metric.update(INPUTS)
    metric.cavs = CAVs(CAVS[:2], torch.zeros(2), torch.ones(2), ["a", "b"])
    torch.testing.assert_close(metric(INPUTS), reference.tcav(MODEL, INPUTS, CAVS[:2], 1).float())
    assert metric.names == ["a", "b"]
    with pytest.raises(ValueError, match=r"Call `reset\(\)` first"):
        metric.cavs = CAVS
    restored = TCAVScore(MODEL, None, 1)
    restored.load_state_dict(metric.state_dict())
    assert torch.equal(restored.compute(), metric.compute())
    metric.reset()
    metric.cavs = nn.Parameter(CAVS.clone())
    torch.testing.assert_close(metric(INPUTS), reference.tcav(MODEL, INPUTS, CAVS, 1).float())
    assert not list(metric.parameters())


class Counting(nn.Linear):
    """It writes to its input and to its weights, and draws a number."""

    def forward(self, x):
        self.weight.data += 1
        torch.rand(1)
        return super().forward(x.relu_())


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
@pytest.mark.parametrize("first", [nn.Linear, Counting])
def test_blocks_of_rows_give_the_formula_and_change_nothing(first, scale, labelled, monkeypatch):
    monkeypatch.setattr("explainmetrics.explainers.plain_head._CPU_BLOCK", 200)
    monkeypatch.setattr("explainmetrics.explainers.plain_head._COPIED_UP_TO", 0)
    head, x, cavs = nn.Sequential(first(9, 5), nn.GELU(), nn.Linear(5, 2)), torch.randn(70, 9), torch.randn(3, 9)
    labels = torch.arange(70) % 2 if labelled else None
    exact = x.double().requires_grad_()
    (gradients,) = torch.autograd.grad(copy.deepcopy(head).double()(exact + 0)[:, 1].sum(), exact)
    wanted = (gradients @ cavs.double().T > 0)[slice(1, None, 2) if labelled else slice(None)]
    head[2].weight.data *= scale
    before = copy.deepcopy((x, head.state_dict(), torch.get_rng_state()))
    found = em.functional.tcav_score(x, head, cavs * scale, 1, labels=labels)
    torch.testing.assert_close(found, wanted.float().mean(0))
    torch.testing.assert_close((x, head.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)


def test_an_absurd_number_of_classes_is_refused_at_once():
    with pytest.raises(ValueError, match="`num_classes` stands for"):
        em.TCAVScore(None, torch.eye(2), num_classes=10**12)
    with pytest.raises(ValueError, match="`targets` stands for"):
        em.run_tcav(nn.Linear(2, 2), "", {"a": torch.eye(2)}, torch.eye(2), torch.eye(2), targets=range(10**12))


@pytest.mark.parametrize("write", [lambda x: x.data.clamp_(-6, 6), lambda x: x.max() > 6 and x.clamp_(-6, 6)])
def test_a_large_input_is_not_written_to(write):
    x, head, cavs = torch.randn(100, 1000), nn.Linear(1000, 1), torch.randn(2, 1000)
    x[50, 0] = 9
    head.register_forward_pre_hook(lambda _, inputs: (write(inputs[0]), None)[1])
    assert em.functional.tcav_score(x, head, cavs).shape == (2,)
    assert x[50, 0] == 9


@pytest.mark.parametrize(
    "mix", [lambda x: nn.functional.layer_norm(x, x.shape), lambda x: torch.addmm(x.detach().mean(0), x, torch.eye(6))]
)
def test_rows_that_mix_in_a_plain_looking_graph_are_refused(mix):
    weights = torch.randn(6, 3)
    with pytest.raises(ValueError, match="other rows"):
        em.functional.tcav_score(torch.randn(9, 6), lambda x: mix(x).tanh() @ weights, torch.eye(6))


def test_a_gradient_hook_that_mixes_rows_is_refused():
    first, second = torch.randn(6, 5), torch.randn(5, 3)

    def head(x):
        hidden = x @ first
        hidden.register_hook(lambda gradient: gradient - gradient.mean(0))
        return hidden.tanh() @ second

    with pytest.raises(ValueError, match="other rows"):
        em.functional.tcav_score(torch.randn(9, 6), head, torch.eye(6))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_simple_layers_run_in_eval_mode_and_change_nothing(mode):
    head = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 8), nn.Dropout(0.9), nn.Tanh(), nn.Linear(8, 2))
    x, cavs = torch.randn(50, 6), torch.randn(4, 6)
    leaf = x.clone().requires_grad_()
    (gradients,) = torch.autograd.grad(copy.deepcopy(head).eval()(leaf + 0)[:, 1].sum(), leaf)
    before = x.clone(), torch.get_rng_state()
    with mode():
        found = em.functional.tcav_score(x, head, cavs, 1)
    torch.testing.assert_close(found, (gradients @ cavs.T > 0).float().mean(0))
    torch.testing.assert_close((x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert all(part.training for part in head.modules())
    assert all(weight.grad is None for weight in head.parameters())


@pytest.mark.parametrize("how", ["hook", "global hook", "patch"])
def test_simple_layers_that_run_other_code_are_guarded(how):
    head, x = nn.Linear(6, 2), torch.randn(9, 6)

    def disturb(*_):
        head.bias.data += torch.rand(2)

    if how == "patch":
        head.forward = lambda x: (disturb(), nn.Linear.forward(head, x))[1]
    register = {"hook": head.register_forward_pre_hook, "global hook": register_module_forward_pre_hook}
    before = head.bias.clone(), torch.get_rng_state()
    with register.get(how, contextlib.nullcontext)(disturb):
        em.functional.tcav_score(x, head, torch.eye(6))
    torch.testing.assert_close((head.bias, torch.get_rng_state()), before, rtol=0, atol=0)


def test_a_batch_statistic_is_refused_though_the_first_row_equals_it():
    x, weights = torch.randn(9, 6), torch.randn(6, 3)

    def head(rows):
        return torch.addmm(rows.detach().mean(0), rows, torch.eye(6)).tanh() @ weights

    with pytest.raises(ValueError, match="other rows"):
        em.functional.tcav_score(torch.cat([x.mean(0, True), x]), head, torch.eye(6))


def test_maps_of_a_column_major_table_are_contiguous():
    assert em.explain(nn.Linear(6, 3), torch.randn(6, 9).T, "input_x_gradient").is_contiguous()
