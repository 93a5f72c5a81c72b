"""Other libraries' loaders and streams give the scores of the same data as tensors, and keep their own position."""

import datasets
import pytest
import torch
import webdataset
from torch.utils.data import TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import explainmetrics as em
from tests.support.steps import CONCEPT, NEGATIVES, X, Y, mlp

NET = mlp()


def scores(data):
    return em.evaluate(NET, data, em.Sparseness(), controls=False, progress=False).scores["saliency"]["sparseness"]


def rows(x=X):
    return datasets.Dataset.from_dict({"x": x.tolist(), "label": Y.tolist()}).with_format("torch")


def pipeline(x=X):
    return webdataset.FluidWrapper(lambda: zip(x, Y, strict=True))


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_restored_stateful_loader(shuffle):
    first, second = (StatefulDataLoader(TensorDataset(X, Y), 4, shuffle=shuffle) for _ in range(2))
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(scores(second), scores((X, Y)))
    torch.testing.assert_close(list(second), list(batches))


def test_a_restored_stream():
    stream = rows().to_iterable_dataset().with_format("torch")
    next(iter(stream))
    stream.load_state_dict(stream.state_dict())
    torch.testing.assert_close(scores(stream), scores((X, Y)))
    assert len(list(stream)) == len(X) - 1


BATCHED = {
    "WebLoader": lambda x: webdataset.WebLoader(pipeline(x), batch_size=4),
    "batched": lambda x: pipeline(x).batched(4),
    "unbatched again": lambda x: pipeline(x).batched(4).unbatched(),
    "batch": lambda x: rows(x).to_iterable_dataset().batch(4).with_format("torch"),
}


@pytest.mark.parametrize("name", BATCHED)
def test_a_stream_of_batches(name):
    torch.testing.assert_close(scores(BATCHED[name](X)), scores((X, Y)))
    sets = ((CONCEPT, NEGATIVES), map(BATCHED[name], (CONCEPT, NEGATIVES)))
    reports = [em.run_tcav(NET, "1", {"c": own}, others, (X, Y), targets=[0], progress=False) for own, others in sets]
    torch.testing.assert_close(*(report.cavs["1"].vectors for report in reports))


def test_columns():
    torch.testing.assert_close(scores((rows()["x"], rows()["label"])), scores((X, Y)))
