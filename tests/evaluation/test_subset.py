"""`max_samples` is one random subset, however the data comes, and the other samples cost no pass."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset

import explainmetrics as em
from explainmetrics.callbacks import SparsenessCallback, TCAVCallback
from tests.support.trainers import Wrapped, validate

X = torch.cat([torch.arange(200.0)[:, None] / 200, torch.linspace(-1, 1, 1000).view(200, 5).sin()], dim=1)
Y = torch.arange(200) // 50  # sorted by class


class Squeezing(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4))

    def forward(self, x):
        return super().forward(x).squeeze().log_softmax(1)


def numbers(rows):
    return (rows[:, 0] * 200).round().long().tolist()


class Number(em.SampleMetric):
    def score(self, explained):
        return torch.tensor(numbers(explained.inputs))


def chosen(data, model=None, **options):
    options = {"max_samples": 24, "controls": False, "progress": False, **options}
    return em.evaluate(model or Squeezing(), data, Number(), **options).scores["saliency"]["number"].long().tolist()


def test_any_container_gives_the_same_subset_of_all_classes():
    wanted, dataset = chosen((X, Y)), TensorDataset(X, Y)
    assert (len(wanted), sorted(set(wanted)), {row // 50 for row in wanted}) == (24, wanted, {0, 1, 2, 3})
    for data in (dataset, DataLoader(dataset, 7, shuffle=True), list(DataLoader(dataset, 10))):
        assert chosen(data) == wanted
    assert chosen((X, Y), seed=1) != wanted
    assert chosen((X, Y), max_samples=999) == list(range(200))
    of_some = chosen(DataLoader(dataset, 8, sampler=SubsetRandomSampler(range(100, 140))))
    assert (len(of_some), min(of_some) >= 100, max(of_some) < 140) == (24, True, True)


def test_the_others_are_neither_loaded_nor_run():
    class Noting(Dataset):
        def __len__(self):
            return 200

        def __getitem__(self, index):
            loaded.append(index)
            return X[index], Y[index]

    loaded, model, ran = [], Squeezing(), set()
    model.register_forward_pre_hook(lambda module, args: ran.update(numbers(args[0])))
    assert chosen(DataLoader(Noting(), 10), model) == loaded == sorted(ran)


def test_the_callbacks_score_that_subset_in_every_run():
    net, rows, ran = Squeezing(), chosen((X, Y)), set()
    net.register_forward_pre_hook(
        lambda module, args: ran.update(numbers(args[0]) * (len(args[0]) > 3))
    )  # the probe has fewer
    study = {"cavs": torch.eye(8)[:1], "targets": [0, 1, 2, 3], "max_samples": 24}
    ours = [SparsenessCallback(max_samples=24), TCAVCallback("net.1", **study)]
    found = [validate(ours, Wrapped(net), DataLoader(TensorDataset(X, Y), size)) for size in (10, 25)]
    assert ran <= set(rows)
    wanted = em.functional.sparseness(em.explain(net, X[rows], target=Y[rows])).item()
    assert [run["val/sparseness"] for run in found] == pytest.approx([wanted] * 2)
    assert [row.num_samples for row in ours[1].report.rows] == Y[rows].bincount().tolist()
    report = em.run_tcav(net, "1", None, None, (X, Y), progress=False, **study)
    assert [row.score for row in report.rows] == [row.score for row in ours[1].report.rows]


def test_groups_and_options_follow_the_chosen_rows():
    options = {"max_samples": 24, "groups": Y, "progress": False}
    model, rows = Squeezing(), chosen((X, Y))
    result = em.evaluate(model, (X, Y), em.Deletion(baseline=X.flip(0)), **options)
    assert result.groups == Y[rows].tolist()
    maps = em.explain(model, X[rows], target=Y[rows])
    wanted = em.functional.deletion(model, maps, X[rows], Y[rows], baseline=X.flip(0)[rows], reduction="none")
    torch.testing.assert_close(result.scores["saliency"]["deletion"], wanted)


def test_data_without_a_known_order_is_refused():
    with pytest.raises(ValueError, match="it is a stream"):
        chosen(iter(DataLoader(TensorDataset(X, Y), 10)))
    with pytest.raises(ValueError, match="shuffle=False"):
        validate([SparsenessCallback(max_samples=5)], Wrapped(Squeezing()), DataLoader(TensorDataset(X, Y), 9, True))
