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

from explainmetrics.callbacks import SparsenessCallback
from explainmetrics.evaluation.extremes import Extremes
from explainmetrics.functional import sparseness
from tests.support.trainers import Model, Wrapped, X, Y, callbacks, close, expected, loader, trainer, validate

FIGURES = ["val/deletion_curve", "val/sparseness_maps", "val/tcav_scores"]


def test_figures_and_values_reach_tensorboard_and_a_csv_loggers_folder():
    model, board, csv, before = Model(), TensorBoardLogger("board"), CSVLogger("csv"), plt.get_fignums()
    trainer(callbacks(log_figures=True), logger=[board, csv]).fit(model, loader(), loader())
    events = EventAccumulator(board.log_dir).Reload()
    assert sorted(events.Tags()["images"]) == FIGURES
    for tag in FIGURES:
        assert [image.step for image in events.Images(tag)] == [5, 11] == [x.step for x in events.Scalars("val/mass")]
        assert plt.imread(io.BytesIO(events.Images(tag)[-1].encoded_image_string)).std() > 0.05
    assert {key: events.Scalars(key)[-1].value for key in expected(model)} == close(expected(model))
    assert len(list(Path(csv.log_dir, "figures").glob("*.png"))) == 6
    assert plt.get_fignums() == before


def test_figures_are_sent_only_on_request():
    board = TensorBoardLogger("board")
    trainer(callbacks(), logger=board).validate(Model(), loader(), verbose=False)
    assert EventAccumulator(board.log_dir).Reload().Tags()["images"] == []


def test_the_maps_shown_are_the_extremes_of_the_whole_run():
    extremes, scores = Extremes(), sparseness(X, reduction="none").sort().values.tolist()
    for batch in X.split(3):
        extremes.update(batch, None, "auto")
    figure = extremes.figure(0, 1)
    plt.close(figure)
    assert [ax.get_title() for ax in figure.axes] == [f"Gini {x:.3f}" for x in scores[:-5:-1] + scores[:4]]


@pytest.mark.parametrize("shape", [(3, 5, 6), (1, 7, 5, 6)], ids=["image", "volume"])
def test_each_map_is_shown_beside_its_input(shape):
    class Keeping(CSVLogger):
        experiment = SimpleNamespace(add_figure=lambda key, figure, *args, **kwargs: figures.append(figure))
        log_metrics = log_hyperparams = save = finalize = lambda *args, **kwargs: None

    figures, x, net = [], torch.rand(3, *shape), torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(2))
    callback = SparsenessCallback(lambda model, inputs, target: inputs**8, log_figures=True)
    validate([callback], Wrapped(net), DataLoader(TensorDataset(x, Y[:3]), 2), logger=Keeping("."))
    sparsest = x[sparseness(x**8, reduction="none").argmax()]
    middle = sparsest if len(shape) == 3 else sparsest[:, 3]
    picture, values = (torch.tensor(ax.images[0].get_array()).float() for ax in figures[0].axes[:2])
    torch.testing.assert_close(
        picture, ((middle - middle.min()) / (middle.max() - middle.min())).movedim(0, -1).squeeze()
    )
    torch.testing.assert_close(values / values.max(), (middle**8).sum(0) / (middle**8).sum(0).max())
