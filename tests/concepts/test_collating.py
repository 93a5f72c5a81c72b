"""Concept examples beside a collate_fn of the user's own."""

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

import explainmetrics as em
from explainmetrics.callbacks import TCAVCallback
from tests.support.steps import CONCEPT, NEGATIVES, X, Y, mlp, module_of
from tests.support.trainers import close, validate


class Listed(Dataset):
    def __init__(self, samples):
        self.samples = list(samples)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


class Streamed(IterableDataset):
    def __init__(self, samples):
        self.samples = list(samples)

    def __iter__(self):
        return iter(self.samples)


def labelled(x):
    return list(zip(x, Y, strict=True))


def study(net, concept, negatives, data, **options):
    return em.run_tcav(net, "1", {"c": concept}, negatives, data, targets=[1], progress=False, **options)


def check_cav(report, net, concept=CONCEPT, negatives=NEGATIVES):
    (cavs,) = report.cavs.values()
    right = normalize(net[:2](concept).mean(0) - net[:2](negatives).mean(0), dim=0)
    torch.testing.assert_close(cavs.vectors[0], right, atol=1e-5, rtol=0)


def skipping(samples):
    readable = [x for x in samples if x is not None]
    return default_collate(readable) if readable else None


def with_gaps(x):
    samples = labelled(x)
    return [None, *samples[:7], None, None, *samples[7:], None]


WITH_GAPS = {
    "a dataset": lambda x: Listed(with_gaps(x)),
    "a stream": lambda x: Streamed(with_gaps(x)),
    "a loader": lambda x: DataLoader(with_gaps(x), 2, collate_fn=skipping),
}


@pytest.mark.parametrize("form", WITH_GAPS.values(), ids=WITH_GAPS)
def test_a_batch_of_none_is_skipped(form):
    module = module_of(lambda m, b: b and torch.nn.functional.cross_entropy(m.net(b[0]), b[1]))
    data = DataLoader(with_gaps(X), 1, collate_fn=skipping)
    validate([tcav := TCAVCallback("net.1", {"c": form(CONCEPT)}, form(NEGATIVES), targets=[1])], module, data)
    wanted = study(module.net, CONCEPT, NEGATIVES, (X, Y)).rows[0]
    for report in (tcav.report, study(module.net, form(CONCEPT), form(NEGATIVES), data)):
        check_cav(report, module.net)
        assert [report.rows[0].effect, report.rows[0].num_samples] == close([wanted.effect, 7], 1e-4)


def test_evaluate_skips_a_batch_of_none():
    net, data = mlp(), DataLoader(with_gaps(X), 2, collate_fn=skipping)
    found, wanted = (em.evaluate(net, x, [em.Sparseness()], ["saliency"], progress=False) for x in (data, (X, Y)))
    assert [found.rows[0].mean, found.rows[0].num_samples] == close([wanted.rows[0].mean, 21])


@pytest.mark.parametrize("collate_fn", [skipping, lambda samples: default_collate(list(filter(None, samples)))])
def test_groups_and_tables_keep_their_rows_though_samples_are_dropped(collate_fn):
    net, samples, data = (
        mlp(),
        [*labelled(X)[:3], None, *labelled(X)[3:]],
        DataLoader(labelled(X), 8, collate_fn=collate_fn),
    )
    groups, has_it = np.arange(21) // 3, (X[:, 0] > 0).numpy()
    found = study(net, em.Concept(Listed(samples), groups=np.insert(groups, 3, 0)), NEGATIVES, data).rows[0]
    wanted = study(net, em.Concept(X, groups=groups), NEGATIVES, data).rows[0]
    assert [found.p_value, found.effect_low] == close([wanted.p_value, wanted.effect_low], 1e-4)
    table = em.concepts_from_labels(Listed(samples), np.insert(has_it, 3, True))
    check_cav(em.run_tcav(net, "1", table, None, data, targets=[1], progress=False), net, X[has_it], X[~has_it])
