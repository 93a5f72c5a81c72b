"""A tensor subclass with the habits of MONAI's MetaTensor, and calls whose results it must not change."""

import torch
from torch import nn
from torch.utils.data import DataLoader

import explainmetrics as em
from explainmetrics import functional as fn


class Annotated(torch.Tensor):
    """Spreads to every result, passes sizes on by keyword, and cannot be indexed by a tensor of rows."""

    def new_empty(self, size, **options):
        return self.as_subclass(torch.Tensor).new_empty(size=size, **options).as_subclass(Annotated)

    def __getitem__(self, index):
        if isinstance(index, torch.Tensor):
            raise IndexError("The metadata has no such rows.")
        return super().__getitem__(index)


def annotated(x):
    return x.as_subclass(Annotated)


def network(*ending):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        body = nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 6, 3, 2), nn.ReLU()
        return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3), *ending)


_generator = torch.Generator().manual_seed(0)
X, CONCEPT, NEGATIVES, MAPS = torch.randn(4, 24, 1, 12, 12, generator=_generator)
Y, REGIONS, QUIET = torch.arange(24) % 3, X > 0.5, {"progress": False}


def _loader(wrap, *columns):
    def collate(rows):
        return [wrap(torch.stack(column)) for column in zip(*rows, strict=True)]

    return DataLoader(list(zip(*columns, strict=True)), 10, collate_fn=collate)


def _means(result):
    return torch.tensor([row.mean for row in result.rows])


def _study(model, concept, negatives, data, **options):
    report = em.run_tcav(model, "3", {"c": concept}, negatives, data, targets=[0, 1], **QUIET, **options)
    return report.cavs["3"].vectors, torch.tensor([row.score for row in report.rows])


def _table(model, w):
    metrics = [em.PointingGame(), em.RelevanceMassAccuracy(), em.RelevanceRankAccuracy(), em.RegionAUROC()]
    metrics += [em.Deletion(), em.Infidelity(), em.MaxSensitivity(), em.ParameterRandomisation()]
    return _means(em.evaluate(model, _loader(w, X, Y, REGIONS), metrics, ["saliency", "grad_cam"], **QUIET))


def _own_explainer(model, inputs, target):
    return torch.autograd.grad(model(inputs).gather(1, target[:, None]).sum(), inputs)[0]


# From a model, and a function that makes a tensor the subclass, to some tensors.
CALLS = {
    "run_tcav": lambda m, w: _study(m, w(CONCEPT + 1), w(NEGATIVES), (w(X), w(Y)), impact=True, pool="mean"),
    "run_tcav on loaders": lambda m, w: _study(
        m, _loader(w, CONCEPT + 1, Y), _loader(w, NEGATIVES, Y), _loader(w, X, Y)
    ),
    "discover_concepts": lambda m, w: (
        em.discover_concepts(m, "3", _loader(w, X, Y), target=0, n_concepts=2, **QUIET).cavs.vectors
    ),
    "evaluate": _table,
    "EditEffect": lambda m, w: _means(
        em.evaluate(m, _loader(w, X, Y), em.EditEffect(lambda x: w(x.flip(3)), seed=0), **QUIET)
    ),
    "localisation": lambda m, w: [f(w(MAPS), w(REGIONS)) for f in (fn.pointing_game, fn.relevance_mass_accuracy)],
    "deletion": lambda m, w: fn.deletion(m, w(MAPS), w(X), w(Y), baseline=w(X.mean(0))),
    "layer values": lambda m, w: (em.layer_activations(m, "3", w(X)), em.layer_gradients(m, "3", w(X), w(Y))),
    "a function": lambda m, w: em.explain(m, w(X), _own_explainer, target=w(Y)),
    **{
        name: lambda m, w, name=name: em.explain(m, w(X), name, target=w(Y))
        for name in ("saliency", "grad_cam", "integrated_gradients", "smoothgrad", "occlusion")
    },
}


def check_call(name, wrap, *ending):
    """The model must get the subclass in every pass, and the result must be the plain tensors'."""
    model, seen = network(*ending), set()
    plain = CALLS[name](model, lambda x: x)
    model.register_forward_pre_hook(lambda module, args: seen.add(type(args[0])))
    found = CALLS[name](model, wrap)
    torch.testing.assert_close(found, plain, equal_nan=True)
    assert {type(x) for x in (found if isinstance(found, tuple | list) else [found])} == {torch.Tensor}
    assert seen <= {type(wrap(X))}
