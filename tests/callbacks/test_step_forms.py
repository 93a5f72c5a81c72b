"""The forms of module, step and batch that frameworks have. The callbacks get no glue, and must match plain torch."""

from collections import UserDict, namedtuple
from dataclasses import dataclass, replace

import datasets
import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate
from torchmetrics.functional import accuracy

import explainmetrics as em
from explainmetrics.callbacks import AttributionCallback, SparsenessCallback, TCAVCallback
from tests.support.steps import (
    CONCEPT,
    NEGATIVES,
    X,
    Y,
    batches,
    check_study,
    gradient,
    mlp,
    module_of,
    saliency_gini,
    sparseness,
)
from tests.support.subclasses import Annotated, annotated
from tests.support.trainers import close, gini, validate

CE = F.cross_entropy
Result = namedtuple("Result", ["features", "scores"])


class Slotted:
    __slots__ = ("__note", "past", "static")

    def __init__(self, past):
        self.past, self.static, self.__note = past, None, "kept"

    def rows(self):
        assert self.__note == "kept"
        return self.past


@dataclass
class Record:
    image: torch.Tensor
    truth: torch.Tensor


class Encoding(UserDict):
    @property
    def rows(self):
        return self["rows"]


def as_dict(x, y):
    return {"image": x, "target": y, "file": ["a.png"] * len(x)}


def through_net(m, x):
    return m.net(x)


def focal(logits, y):
    return -(logits.softmax(1).gather(1, y[:, None]) ** 2).mean()


def with_own_loss(m, x, labels=None):
    logits = m.net(x)
    return {"loss": None if labels is None else CE(logits.view(-1, 3), labels.view(-1)), "out": logits, "x": x * 2}


def sorted_by_size(m, b):
    order = b[0].norm(dim=1).argsort()
    return CE(m.net(b[0][order]), b[1][order])


def pair(x, y):
    return x, y


# The step, the module's `forward` if it has one, and how inputs and labels make a batch.
FORMS = {
    "no forward": (lambda m, b: CE(m.net(b[0]), b[1]), None, pair),
    "torchgeo": (
        lambda m, b: CE(m(b["image"]).squeeze(1), b["target"]),
        lambda m, *args, **kwargs: m.net(*args, **kwargs),
        as_dict,
    ),
    "lightly": (lambda m, b: CE(m.forward(b[0]), b[1]), through_net, lambda x, y: (x, y, ["a"] * len(x))),
    "torch-uncertainty": (
        lambda m, b: m.forward(b[0], save=False).view(1, -1, 3).softmax(2).mean(0).argmax(1) == b[1],
        lambda m, x, save: m.net(x),
        pair,
    ),
    "pytorch_tabular": (
        lambda m, b: CE(m(b)["scores"][:, 0:3], b["target"][:, 0]),
        lambda m, b: {"scores": m.net(b["rows"]), "features": b["rows"] * 2},
        lambda x, y: {"target": y[:, None], "rows": x, "categories": torch.empty(len(x), 0)},
    ),
    "darts": (lambda m, b: CE(m(Slotted(b[0])).scores, b[1]), lambda m, b: Result(None, m.net(b.rows())), pair),
    "pytorch-concepts": (
        lambda m, b: CE(m.forward(query=["y"], evidence={"input": b["inputs"]["x"]}).scores, b["concepts"]["y"]),
        lambda m, query, evidence: Result(evidence["input"] + len(query), m.net(evidence["input"])),
        lambda x, y: {"inputs": {"x": x}, "concepts": {"y": y}},
    ),
    "a dataclass": (lambda m, b: CE(m(b), b.truth), lambda m, b: m.net(b.image), Record),
    "a mapping with properties": (lambda m, b: CE(m(Encoding(rows=b[0])), b[1]), lambda m, b: m.net(b.rows), pair),
    "forward takes the pair": (lambda m, b: CE(m(b), b[1]), lambda m, b: m.net(b[0]), pair),
    "forward returns the loss": (lambda m, b: m(*b), lambda m, x, y: CE(m.net(x), y), pair),
    "forward returns the loss beside the logits": (lambda m, b: m(b[0], labels=b[1])["loss"], with_own_loss, pair),
    "forward returns classes": (lambda m, b: CE(m.net(b[0]), b[1]), lambda m, x: m.net(x).argmax(1), pair),
    "labels first": (lambda m, b: CE(m.net(b[1]), b[0]), None, lambda x, y: (y, x)),
    "labels from 1": (lambda m, b: CE(m.net(b[0]), b[1] - 1), None, lambda x, y: (x, y + 1)),
    "one-hot labels": (lambda m, b: CE(m.net(b[0]), F.one_hot(b[1], 3).float()), None, pair),
    "a squared error on one-hot labels": (lambda m, b: F.mse_loss(F.one_hot(b[1], 3).float(), m.net(b[0])), None, pair),
    "log-softmax and a temperature": (lambda m, b: F.nll_loss((m.net(b[0]) / 2).log_softmax(1), b[1]), None, pair),
    "a prior": (lambda m, b: CE(m.net(b[0]) + torch.tensor([9.0, 0, -9]), b[1]), None, pair),
    "a loss of its own": (lambda m, b: focal(m.net(b["image"]), b["target"]), None, as_dict),
    "only a metric": (lambda m, b: accuracy(m.net(b.image), b.truth, "multiclass", num_classes=3), None, Record),
    "more columns than classes": (
        lambda m, b: CE(m(b[0])[:, 2:], b[1]),
        lambda m, x: torch.cat([x[:, :2], m.net(x)], 1),
        pair,
    ),
    "classes in another order": (lambda m, b: CE(m(b[0])[:, [2, 0, 1]], b[1]), lambda m, x: m.net(x).roll(-1, 1), pair),
    "the last position": (lambda m, b: CE(m(b[0])[:, -1], b[1]), lambda m, x: m.net(torch.stack([-x, x], 1)), pair),
    "sorted rows": (sorted_by_size, None, pair),
    "an option that changes": (
        lambda m, b: CE(m(b[0], size=len(b[0]), act=torch.clone), b[1]),
        lambda m, x, size, act: m.net(act(x).view(size, 10)),
        pair,
    ),
    "a second pass for a figure": (lambda m, b: (m.net(b[0][:1] * 2), CE(m.net(b[0]), b[1])), None, pair),
    "backbone and head, joined by forward": (lambda m, b: CE(m.net[4](m.net[:4](b[0])), b[1]), through_net, pair),
    "in chunks": (lambda m, b: CE(torch.cat([m(x) for x in b[0].split(3)]), b[1]), through_net, pair),
    "the batch is overwritten": (lambda m, b: (CE(m.net(b[0]), b[1]), b[0].zero_(), b[1].zero_()), None, pair),
    "MONAI": (lambda m, b: CE(m.net(b[0]), b[1]), None, lambda x, y: (annotated(x), annotated(y))),
}


@pytest.mark.parametrize("form", FORMS)
def test_both_callbacks_follow_the_step(form):
    step, forward, pack = FORMS[form]
    module = module_of(step, forward)
    fresh = lambda x, y: pack(x.clone(), y.clone())  # noqa: E731
    assert sparseness(module, batches(fresh)) == close(saliency_gini(module.net))
    if form != "the last position":  # whose layer has positions
        check_study(module, module.net, fresh)


def scaled(x):
    return (x * 3 - 1).tanh()


class Normalise(L.Callback):
    """As anomalib's, it changes the batch in place. It logs too."""

    def __init__(self):
        self.seen = []

    def on_validation_batch_start(self, trainer, module, batch, batch_idx):
        batch["image"] = scaled(batch["image"])
        self.seen.append(batch_idx)
        self.log("mean", batch["image"].mean(), batch_size=len(batch["image"]))


@pytest.mark.parametrize("forward", [None, through_net, lambda m, x: m.net(scaled(x)) * 2])
def test_a_step_that_normalises(forward):
    module = module_of(lambda m, b: CE(m.net(scaled(b[0])), b[1]), forward)
    assert sparseness(module) == close(saliency_gini(module.net, scaled(X)))
    check_study(module, module.net, prepare=scaled)


def test_a_forward_that_normalises_as_the_step_does_keeps_its_maps_on_the_batch():
    module = module_of(lambda m, b: CE(m.net(scaled(b[0])), b[1]), lambda m, x: m.net(scaled(x)))
    assert sparseness(module) == close(saliency_gini(module))


def test_backbone_and_head_after_a_normalisation():
    module = module_of(lambda m, b: CE(m.net[4](m.net[:4](scaled(b[0]))), b[1]), through_net)
    assert sparseness(module) == close(saliency_gini(module.net, scaled(X)))
    check_study(module, module.net, prepare=scaled)


@pytest.mark.parametrize("glue", [{}, {"forward": through_net, "unpack": lambda b: (b["image"], b["target"])}])
def test_a_later_callback_that_normalises(glue):
    module, normalise = module_of(lambda m, b: CE(m.net(b["image"]), b["target"])), Normalise()
    found = validate([SparsenessCallback(**glue), Normalise()], module, batches(as_dict))
    assert found == close({"val/sparseness": saliency_gini(module.net, scaled(X)), "mean": scaled(X).mean().item()})
    check_study(module, module.net, as_dict, scaled, [normalise], **glue)
    assert normalise.seen == [0, 1, 2]
    assert module.trainer.callback_metrics["mean"] == close(found["mean"])


def test_a_transfer_hook_and_a_step_that_both_change_the_batch():
    module = module_of(lambda m, b: CE(m.net(b["image"].tanh()), b["target"]))
    module.on_after_batch_transfer = lambda batch, dataloader_idx: {**batch, "image": batch["image"] * 3 - 1}
    check_study(module, module.net, as_dict, scaled)


def test_an_adapter_takes_the_steps_call_and_its_labels():
    net = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 2, 1))
    x, y = torch.rand(16, 3, 8, 8) * 255, torch.randint(2, (16, 8, 8))
    right = gini(gradient(lambda x: (net(x)[:, 1] * y).sum((1, 2)) / y.sum((1, 2)), x / 255).abs().mean(1))
    for loss in (CE, lambda out, y: CE(out.movedim(1, -1).reshape(-1, 2), y.flatten())):
        module = module_of(lambda m, b, loss=loss: loss(m.net(b["image"] / 255), b["target"]), net=net)
        assert sparseness(module, batches(as_dict, x, y), forward=em.Segmentation(1, "labelled")) == close(right)


def forecast(m, x):
    gate = m.gate(x[:, :2])
    return {"prediction": (m.net(x) + 0.01 * gate)[..., None], "gate": gate}


@pytest.mark.parametrize(
    "use",
    [
        lambda found, y: (F.mse_loss(found["prediction"].flatten(), y), found["gate"].mean()),
        lambda found, y: ((found["prediction"].flatten() - y).abs().mean(), found["gate"].mean()),
        lambda found, y: found["prediction"].cpu(),
    ],
    ids=["torch's loss", "a loss of its own", "kept for later"],
)
def test_a_gate_beside_the_prediction(use):
    module = module_of(lambda m, b: use(m(b[0]), b[1]), forecast, net=mlp(1), gate=nn.Linear(2, 1))
    right = gini(gradient(lambda x: module(x)["prediction"], X))
    assert sparseness(module, batches(y=X[:, 0])) == close(right)


@pytest.mark.parametrize(
    "options", [{"output": lambda found: found["prediction"][:, 2, 0]}, {"output": "prediction", "target": 2}]
)
def test_output_and_target_pick_a_horizon(options):
    module = module_of(lambda m, b: m(b[0]), forecast, net=mlp(), gate=nn.Linear(2, 1))
    assert sparseness(module, **options) == close(gini(gradient(lambda x: module(x)["prediction"][:, 2], X)))


@pytest.mark.parametrize("output", [1, "scores", lambda result: result.scores])
def test_output_picks_one_of_two_losses_with_its_labels(output):
    def step(m, b):
        found = m(b[0])
        return CE(found.features, 2 - b[1]) + CE(found.scores, b[2])

    module = module_of(step, lambda m, x: Result(m.other(x), m.net(x)), net=mlp(), other=mlp())
    assert sparseness(module, batches(lambda x, y: (x, y * 0, y)), output=output) == close(saliency_gini(module.net))


def test_windows_that_the_step_cuts_are_the_samples():
    def step(m, b):
        windows = b["series"].unfold(1, 11, 4).flatten(0, 1)
        forecasts = m({"past": windows[:, :10], "future": None})
        return (forecasts[:, 0] - windows[:, 10:]).abs().mean()

    module, series = module_of(step, lambda m, b: m.net(b["past"])[..., None]), torch.randn(21, 19)
    found = sparseness(module, batches(lambda x, y: {"series": x, "columns": ("y",)}, series), target=1)
    assert found == close(gini(gradient(lambda x: module.net(x)[:, 1], series.unfold(1, 11, 4).flatten(0, 1)[:, :10])))


def test_module_picks_one_of_two_networks_at_any_depth():
    both = module_of(lambda m, b: CE(m.net(b[0]), b[1]) + CE(m.teacher(b[0] * 2), b[1]), net=mlp(), teacher=mlp())
    assert sparseness(both, module="teacher") == close(saliency_gini(both.teacher, X * 2))
    check_study(both, both.teacher, prepare=lambda x: x * 2, layer="teacher.0", module="teacher")
    inner = module_of(lambda m, b: CE(m(b[0]), b[1]), lambda m, x: m.net(scaled(x)))
    assert sparseness(inner, module="net") == close(saliency_gini(inner.net, scaled(X)))


def test_a_student_is_followed_and_not_its_teacher():
    def step(m, b):
        taught, logits = m.teacher(b[0]).softmax(1), m.net(b[0])
        return CE(logits, taught) + CE(logits, b[1])

    module = module_of(step, lambda m, x: m.teacher(x), net=mlp(), teacher=mlp())
    assert sparseness(module) == close(saliency_gini(module.net))


def test_an_averaged_twin_is_followed():
    module = module_of(lambda m, b: m.twin(b[0]), through_net, net=mlp(), twin=mlp())
    assert sparseness(module) == close(saliency_gini(module.twin))


def test_a_models_own_auxiliary_loss_is_not_the_steps():
    def forward(m, x):
        hidden = m.net[:4](x)
        return m.net[4](hidden), F.mse_loss(m.decoder(hidden), x)

    module = module_of(lambda m, b: focal(m(b[0])[0], b[1]), forward, net=mlp(), decoder=nn.Linear(16, 10))
    assert sparseness(module) == close(saliency_gini(module.net))


@pytest.mark.parametrize(
    "step",
    [
        lambda m, b: CE(m.net(b[0]), b[1], ignore_index=-1),
        lambda m, b: CE(m.net(b[0])[b[1] >= 0], b[1][b[1] >= 0]),
        lambda m, b: CE(m.net(b[0][b[1] >= 0]), b[1][b[1] >= 0]),
    ],
    ids=["ignore_index", "rows of the output", "rows of the inputs"],
)
def test_samples_that_the_loss_leaves_out(step):
    module, kept = module_of(step), torch.arange(21) % 5 != 4
    assert sparseness(module, batches(y=Y.where(kept, -1))) == close(saliency_gini(module.net, X[kept], Y[kept]))


def test_regions_follow_the_rows_that_the_step_has_sorted():
    def pack(x, y):
        return x, y, x > x.mean(1, keepdim=True)

    module, regions = module_of(sorted_by_size), pack(X, Y)[2]
    found = validate([AttributionCallback({"m": em.RelevanceMassAccuracy()})], module, batches(pack))
    maps = gradient(lambda x: module.net(x)[range(21), Y], X).abs()
    assert found == close({"val/m": ((maps * regions).sum(1) / maps.sum(1)).mean().item()})


@pytest.mark.parametrize(
    ("loss", "outputs", "labels", "task"),
    [
        (F.binary_cross_entropy_with_logits, 3, F.one_hot(Y).float(), "multilabel"),
        (F.binary_cross_entropy_with_logits, 1, (Y[:, None] > 0) * 0.8 + 0.1, "binary"),
        (F.l1_loss, 1, (Y[:, None] > 0).float(), "regression"),
    ],
)
def test_the_loss_states_the_task(loss, outputs, labels, task):
    module, target = module_of(lambda m, b: loss(m.net(b[0]), b[1]), net=mlp(outputs)), 0 if outputs > 1 else "label"
    right = em.evaluate(module.net, (X, labels), em.Deletion(), target=target, task=task, progress=False).rows[0].mean
    found = validate([AttributionCallback({"d": em.Deletion()}, target=target)], module, batches(y=labels))
    assert found["val/d"] == close(right)


def test_an_input_that_the_output_does_not_depend_on():
    def forward(m, past, future, lengths):
        return m.net(torch.cat([past, future], 1)[:, :5].flatten(1))[:, 0] * (lengths > 0)

    def pack(x, y):
        return {"past": x.view(-1, 5, 2), "future": x[:, :6].view(-1, 3, 2), "lengths": y * 0 + 3}, (x[:, 0], None)

    module = module_of(lambda m, b: m(**b[0]), forward)
    right = gini(gradient(lambda x: module.net(x)[:, 0], X))
    assert sparseness(module, batches(pack), features=["past"]) == close(right)


@dataclass
class Graphs:
    nodes: torch.Tensor
    edges: torch.Tensor
    graph: torch.Tensor
    y: torch.Tensor


def as_graphs(x, y):
    """Each row becomes a graph of two or three equal nodes."""
    graph = torch.arange(len(x)).repeat_interleave(2 + y % 2)
    return Graphs(x[graph], torch.arange(len(graph)).expand(2, -1), graph, y)


def pooled(nodes, graph):
    sizes = graph.bincount()
    return nodes.new_zeros(len(sizes), 10).index_add(0, graph, nodes) / sizes[:, None]


GRAPHS = {
    "an object": (lambda m, b: CE(m(replace(b, y=None)), b.y), lambda m, g: m.net(pooled(g.nodes, g.graph))),
    "tensors of one length": (lambda m, b: CE(m(b.nodes, b.graph), b.y), lambda m, x, graph: m.net(pooled(x, graph))),
    "chemprop": (
        lambda m, b: (m(b), CE(m.net(pooled(b.nodes, b.graph) * m.scale(b.nodes).mean().clamp(1, 1)), b.y)),
        lambda m, g: m.net(pooled(g.nodes, g.graph)),
    ),
}


@pytest.mark.parametrize("form", GRAPHS)
def test_graphs_are_measured_after_their_pooling(form):
    module = module_of(*GRAPHS[form], net=mlp(), scale=nn.Linear(10, 1))
    check_study(module, module.net, as_graphs)
    right = gini(gradient(lambda h: module.net[1:](h)[range(21), Y], module.net[0](X)))
    assert sparseness(module, batches(as_graphs), layer="net.0") == close(right)
    with pytest.raises(ValueError, match=r"calls `self.forward` on a batch of 8 graphs.*`layer`"):
        sparseness(module, batches(as_graphs))


def test_a_backbone_under_no_grad_has_concepts():
    module = module_of(lambda m, b: CE(m.forward(b[0]), b[1]), lambda m, x: m.net[1:](torch.no_grad()(m.net[0])(x)))
    check_study(module, module.net)


def test_modules_that_the_step_leaves_in_train_mode_stay_so():
    class Unscale(nn.Module):
        def forward(self, x):
            return x if self.training else x.flip(1)

    module = module_of(lambda m, b: CE(m(b[0]), b[1]), lambda m, x: m.unscale(m.net(x)), net=mlp(), unscale=Unscale())
    module.on_validation_start = module.unscale.train
    assert sparseness(module) == close(saliency_gini(module.net))


def test_a_subclass_reaches_the_model_in_every_pass():
    module, seen = module_of(lambda m, b: CE(m.net(b[0] * 2), b[1])), set()
    module.net.register_forward_pre_hook(lambda _, args: seen.add(type(args[0])))
    check_study(module, module.net, lambda x, y: (annotated(x), y), lambda x: x * 2)
    assert seen == {Annotated}


def test_bare_examples_are_the_calls_inputs():
    module = module_of(lambda m, b: CE(m.net(b["image"].double().float()), b["target"]))
    concept, negatives = X + 1, {"image": X}
    validate([tcav := TCAVCallback("net.0", {"c": concept}, negatives, targets=[1])], module, batches(as_dict))
    right = F.normalize(module.net[0].weight.sum(1), dim=0)
    torch.testing.assert_close(tcav.report.cavs["net.0"].vectors[0], right)


@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: None,
        lambda m, x: m.net[1:](m.net[0](input=x)),
        lambda m, x: m.net[:4](x),
        lambda m, x: m.net[0](x),
        lambda m, x: [m(row[None]) for row in x.flip(0)],
        lambda m, x: m(torch.cat([x.flip(1), x])),
        lambda m, x: (m.twin(x), m(2 * x), m(x.clone())),
    ],
    ids=["nothing", "by keyword", "the first layers", "a backbone", "row by row", "augmented too", "among others"],
)
def test_without_a_loss_a_step_may_run_forward_in_any_way(run):
    module = module_of(lambda m, b: run(m, b[0]), through_net, net=mlp(), twin=mlp())
    assert sparseness(module) == close(saliency_gini(module.net))


def test_the_users_functions_get_the_batchs_form_where_forward_takes_it():
    def explainer(model, inputs, target):
        assert model is module
        return torch.autograd.grad(model(**inputs).gather(1, target[:, None]).sum(), inputs["x"])[0]

    module = module_of(lambda m, b: CE(m.net(b["x"]), b["label"]), through_net)
    found = sparseness(module, batches(lambda x, y: {"x": x, "label": y}), explainer=explainer)
    assert found == close(saliency_gini(module.net))


def test_a_batch_that_the_step_skips_is_not_scored():
    module = module_of(lambda m, b: CE(m.net(scaled(b[0])), b[1]) if len(b[0]) == 8 else None)
    assert sparseness(module) == close(saliency_gini(module.net, scaled(X[:16]), Y[:16]))


def test_a_first_batch_of_one_sample_whose_output_is_squeezed():
    module = module_of(lambda m, b: CE(m(b[0] * 2), b[1].squeeze()), lambda m, x: m.net(x).squeeze())
    assert sparseness(module, batches(size=1)) == close(saliency_gini(module.net, X * 2))


def test_a_table_of_concepts_keeps_its_rows_though_the_step_sorts_them():
    module, has_it = module_of(sorted_by_size), X[:, 0] > 0
    concepts = em.concepts_from_labels(DataLoader(TensorDataset(X, Y), 8), has_it)
    validate([tcav := TCAVCallback("net.0", concepts, targets=[1])], module, batches())
    right = F.normalize(module.net[0](X[has_it]).mean(0) - module.net[0](X[~has_it]).mean(0), dim=0)
    torch.testing.assert_close(tcav.report.cavs["net.0"].vectors[0], right)


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("groups", [None, [0, 0, 1, 1, 2, 3]])
def test_windows_of_one_example_count_as_one_source(batch_size, groups):
    class Windowed(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2))

        def validation_step(self, batch):
            return CE(self.net(batch[0].transpose(0, 1).flatten(0, 1)), batch[1].repeat(7))

    def loader(series):
        return DataLoader(TensorDataset(series, torch.ones(6, dtype=torch.long)), batch_size)

    model, (concept, negatives, data) = Windowed(), torch.randn(3, 6, 7, 5) + torch.randn(3, 6, 1, 5)
    tcav = TCAVCallback("net.1", {"a": em.Concept(loader(concept), groups=groups)}, loader(negatives), targets=[1])
    validate([tcav], model, loader(data))
    sources = torch.arange(6).repeat_interleave(7)
    own = sources if groups is None else torch.tensor(groups)[sources]
    sets = {"a": em.Concept(concept.flatten(0, 1), groups=own)}, em.Concept(negatives.flatten(0, 1), groups=sources + 6)
    (wanted,), (found,) = em.run_tcav(model.net, "1", *sets, data.flatten(0, 1), targets=[1]).rows, tcav.report.rows
    assert [found.p_value, found.effect_low] == close([wanted.p_value, wanted.effect_low], 1e-4)


def scaling_collate(samples):
    x, y = torch.stack([sample.pop("x") for sample in samples]), torch.tensor([sample["y"] for sample in samples])
    return scaled(x), y


class Dicts(torch.utils.data.Dataset):
    def __init__(self, x):
        self.x = x

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"x": self.x[index], "y": index % 3}


class OneShot(IterableDataset):
    def __init__(self, x):
        self.samples = iter(Dicts(x))

    def __iter__(self):
        return self.samples


EXAMPLES = {
    "a dataset like the data": Dicts,
    "a list of its samples": lambda x: list(Dicts(x)),
    "a stream of them": OneShot,
    "a datasets.Dataset": lambda x: datasets.Dataset.from_dict({"x": x, "y": Y}).with_format("torch"),
    "finished samples in a loader": lambda x: DataLoader(TensorDataset(scaled(x), Y), 8),
    "bare inputs in a loader": lambda x: DataLoader(TensorDataset(scaled(x)), 8),
}


@pytest.mark.parametrize("in_callback", [True, False])
@pytest.mark.parametrize("form", EXAMPLES)
def test_examples_get_the_datas_collate_fn(form, in_callback):
    module, data = module_of(lambda m, b: CE(m.net(b[0]), b[1])), DataLoader(Dicts(X), 8, collate_fn=scaling_collate)
    sets = {"c": EXAMPLES[form](CONCEPT)}, EXAMPLES[form](NEGATIVES)
    if in_callback:
        validate([study := TCAVCallback("net.1", *sets, targets=[1])], module, data)
        (cavs,) = study.report.cavs.values()
    else:
        (cavs,) = em.run_tcav(module.net, "1", *sets, data, targets=[1]).cavs.values()
    difference = (module.net[:2](scaled(CONCEPT)) - module.net[:2](scaled(NEGATIVES))).mean(0)
    torch.testing.assert_close(cavs.vectors[0], F.normalize(difference, dim=0), atol=1e-5, rtol=0)


@pytest.mark.parametrize("examples", [[{"x": x} for x in CONCEPT], TensorDataset(CONCEPT, Y)])
def test_examples_that_the_collate_fn_rejects_may_or_may_not_need_it(examples):
    data = DataLoader(Dicts(X), 8, collate_fn=scaling_collate)
    with pytest.raises(TypeError, match=r"Concept 'c' cannot be collated.*wrap them in a DataLoader"):
        em.run_tcav(mlp(), "1", {"c": examples}, Dicts(NEGATIVES), data, targets=[1])


@pytest.mark.parametrize("form", [Dicts, OneShot])
def test_a_collate_fn_for_one_sample_gets_one_example(form):
    net, data = mlp(), DataLoader(Dicts(X), 1, collate_fn=lambda samples: scaling_collate(samples[:1]))
    (cavs,) = em.run_tcav(net, "1", {"c": form(CONCEPT)}, form(NEGATIVES), data, targets=[1]).cavs.values()
    difference = (net[:2](scaled(CONCEPT)) - net[:2](scaled(NEGATIVES))).mean(0)
    torch.testing.assert_close(cavs.vectors[0], F.normalize(difference, dim=0), atol=1e-5, rtol=0)


def sorting_collate(samples):
    return default_collate(sorted(samples, key=lambda sample: float(sample[0].norm())))


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


ROWS = TensorDataset(X, Y)


@pytest.mark.parametrize("examples", [ROWS, Stream(), DataLoader(ROWS, 8, collate_fn=sorting_collate)])
def test_a_table_of_concepts_keeps_its_rows_though_the_collate_fn_sorts_them(examples):
    module, has_it = module_of(lambda m, b: CE(m.net(b[0]), b[1])), X[:, 0] > 0
    tcav = TCAVCallback("net.0", em.concepts_from_labels(examples, has_it), targets=[1])
    validate([tcav], module, DataLoader(ROWS, 8, collate_fn=sorting_collate))
    right = F.normalize(module.net[0](X[has_it]).mean(0) - module.net[0](X[~has_it]).mean(0), dim=0)
    torch.testing.assert_close(tcav.report.cavs["net.0"].vectors[0], right)


def test_groups_keep_their_rows_and_only_a_sorting_collate_fn_costs_passes():
    net, groups, sizes, reports = mlp(), torch.arange(21) // 3, [], []
    net[0].register_forward_pre_hook(lambda _, inputs: sizes[-1].append(len(inputs[0])))
    for collate_fn in (lambda samples: default_collate(samples), sorting_collate):
        sizes.append([])
        concept = em.Concept(DataLoader(TensorDataset(CONCEPT, Y), 7, collate_fn=collate_fn), groups=groups)
        reports.append(em.run_tcav(net, "1", {"c": concept}, NEGATIVES, (X, Y), targets=[1]).rows[0])
    assert reports[1].effect_low == close(reports[0].effect_low)
    assert sizes[0].count(1) < 21 <= sizes[1].count(1)
