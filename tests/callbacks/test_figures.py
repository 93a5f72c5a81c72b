"""What reaches real loggers."""

import io
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, TensorDataset

import explainmetrics as em
from explainmetrics.callbacks import AttributionCallback, SparsenessCallback
from explainmetrics.functional import sparseness
from tests.support.trainers import Model, Wrapped, X, Y, callbacks, close, expected, loader, trainer, validate

FIGURES = ["val/deletion_curve", "val/sparseness_maps", "val/tcav_scores"]


def test_figures_and_values_reach_tensorboard_and_a_csv_loggers_folder():
    model, board, csv, before = Model(), TensorBoardLogger("board"), CSVLogger("csv"), plt.get_fignums()
    trainer(callbacks(log_figures=True), logger=[board, csv]).fit(model, loader(), loader())
    events = EventAccumulator(board.log_dir).Reload()
    assert sorted(events.Tags()["images"]) == sorted([*FIGURES, "val/tcav_history"])
    assert [image.step for image in events.Images("val/tcav_history")] == [11]  # once there is a curve
    for tag in FIGURES:
        assert [image.step for image in events.Images(tag)] == [5, 11] == [x.step for x in events.Scalars("val/mass")]
        assert plt.imread(io.BytesIO(events.Images(tag)[-1].encoded_image_string)).std() > 0.05
    assert {key: events.Scalars(key)[-1].value for key in expected(model)} == close(expected(model))
    assert len(list(Path(csv.log_dir, "figures").glob("*.png"))) == 7
    assert plt.get_fignums() == before


def test_figures_are_sent_only_on_request():
    board = TensorBoardLogger("board")
    trainer(callbacks(), logger=board).validate(Model(), loader(), verbose=False)
    assert EventAccumulator(board.log_dir).Reload().Tags()["images"] == []


def figure_of(callback, model, data):
    class Keeping(CSVLogger):
        experiment = SimpleNamespace(add_figure=lambda key, figure, *args, **kwargs: figures.setdefault(key, figure))
        log_metrics = log_hyperparams = save = finalize = lambda *args, **kwargs: None

    figures = {}
    validate([callback], model, data, logger=Keeping("."))
    return next(iter(figures.items()))


def test_the_examples_are_the_extremes_of_the_named_metric_with_their_classes():
    model, metrics = Model().eval(), {"deletion": em.Deletion(steps=3), "gini": em.Sparseness()}
    key, figure = figure_of(AttributionCallback(metrics, log_figures=True), model, DataLoader(TensorDataset(X, Y), 3))
    scores = em.evaluate(model, (X, Y), metrics, progress=False).scores["saliency"]["deletion"]
    order, predicted = scores.argsort().tolist(), model(X).argmax(1)
    titles = [f"{scores[x]:.3g}\ntrue: {Y[x]}\npredicted: {predicted[x]}" for x in order[:4] + order[:-5:-1]]
    assert (key, [ax.get_title() for ax in figure.axes]) == ("val/deletion_maps", titles)


@pytest.mark.parametrize("shape", [(3, 5, 6), (1, 7, 5, 6)], ids=["image", "volume"])
def test_each_map_is_shown_over_its_input(shape):
    x, net = torch.rand(3, *shape), torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(2))
    callback = SparsenessCallback(lambda model, inputs, target: inputs * (inputs > 0.9), log_figures=True)
    _, figure = figure_of(callback, Wrapped(net), DataLoader(TensorDataset(x, Y[:3] % 2), 2))
    sparsest = x[sparseness(x * (x > 0.9), reduction="none").argmax()]
    shown = sparsest if len(shape) == 3 else sparsest[:, sparsest[0].amax((1, 2)).argmax()]
    red, _, blue = torch.tensor(figure.axes[0].images[0].get_array()).float().unbind(-1)
    is_marked = (shown > 0.9).any(0)
    assert torch.equal(red > blue, is_marked)
    assert torch.corrcoef(torch.stack([red[~is_marked], shown.mean(0)[~is_marked]]))[0, 1] > 0.999
