"""A study's history has what was logged, goes on after a checkpoint, and stays small there."""

import io
import json
import warnings
from dataclasses import replace

import lightning as L
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import explainmetrics as em
from explainmetrics.callbacks import TCAVCallback
from explainmetrics.evaluation.logged import Moment
from tests.support import steps
from tests.support.trainers import CONCEPTS, NEGATIVES, Model, close, logged, pairs, trainer

KEY = "val/tcav_effect/net.1/0/busy"


def study(concepts=CONCEPTS, **options):
    return TCAVCallback("net.1", concepts, NEGATIVES, targets=[0, 1], num_runs=2, **options)


def curves(history, *quantity):
    figure, axes = history.plot(*quantity)
    found = {
        text.get_text().strip(): line.get_xydata()
        for text, line in zip(axes.get_legend().texts, axes.lines, strict=False)
    }
    plt.close(figure)
    return axes.get_xlabel(), found


def test_it_has_the_logged_rows_of_each_epoch():
    class Noting(L.Callback):
        def on_train_epoch_end(self, run, model):
            effects.append(logged(run)[KEY])

    effects, tcav = [], study(log_rows=[(0, "busy")])
    trainer([tcav, Noting()], max_epochs=3).fit(Model(), pairs(), pairs())
    rows = tcav.history.to_dicts()
    assert [(x["epoch"], x["step"], x["loader"], x["concept"]) for x in rows] == [
        (n, 6 * n + 6, 0, "busy") for n in range(3)
    ]
    assert [row["effect"] for row in rows] == close(effects)
    assert em.TCAVRow(**{key: x for key, x in rows[-1].items() if key not in Moment._fields}) == tcav.report.rows[1]
    label, drawn = curves(tcav.history)
    assert label == "Epoch"
    np.testing.assert_allclose(drawn["busy"], list(enumerate(effects)), atol=1e-6)
    with pytest.raises(ValueError, match="impact=True"):
        tcav.history.plot("impact")


def test_it_goes_on_after_a_checkpoint_and_testing_an_earlier_one_cuts_nothing():
    def fitted(epochs, **resume):
        L.seed_everything(0, verbose=False)
        model, tcav = Model(), study()
        model.net[4].p = 0  # a checkpoint does not hold the random state
        saving = ModelCheckpoint("saved", "{epoch}", save_top_k=-1, enable_version_counter=False)
        (run := trainer([tcav, saving], max_epochs=epochs, enable_checkpointing=True)).fit(
            model, pairs(), pairs(), **resume
        )
        return run, tcav

    _, whole = fitted(4)
    run, resumed = fitted(4, ckpt_path="saved/epoch=1.ckpt")
    assert repr(resumed.history.to_dicts()) == repr(whole.history.to_dicts())
    run.test(dataloaders=pairs(), ckpt_path="saved/epoch=0.ckpt", verbose=False)
    assert [row["stage"] for row in resumed.history.to_dicts()[::4]] == ["fit"] * 4 + ["test"]
    assert len(curves(resumed.history, "score")[1]["class 0: busy"]) == 4


def test_the_plot_has_the_latest_training_from_its_first_point_for_each_loader():
    tcav, data = study(log_rows=[(0, "busy")]), [pairs(), pairs(slice(9))]
    for epochs in (3, 2):
        model, run = Model(), trainer([tcav], max_epochs=epochs)
        run.validate(model, data, verbose=False)
        run.fit(model, pairs(), data)
    label, drawn = curves(tcav.history)
    assert (label, len(tcav.history)) == ("Step", 14)
    assert {name: x[:, 0].tolist() for name, x in drawn.items()} == {f"busy (loader {n})": [0, 6, 12] for n in range(2)}


def test_runs_at_one_step_do_not_start_a_new_curve():
    tcav = study(log_rows=[(0, "busy")])
    trainer([tcav], max_epochs=3, val_check_interval=3, accumulate_grad_batches=6).fit(Model(), pairs(), pairs())
    assert curves(tcav.history)[1]["busy"][:, 0].tolist() == [0, 1, 1, 2, 2, 3]
    trainer([tcav]).validate(Model(), pairs(), verbose=False)
    assert not tcav.report.history  # these are other weights


def test_of_many_rows_the_plot_keeps_the_control():
    tcav = study()
    trainer([tcav]).validate(Model(), pairs(), verbose=False)
    history = em.TCAVHistory()
    history.add(Moment("fit", 0, 1), [replace(tcav.report.rows[0], concept=str(n), effect=n) for n in range(12)])
    label, drawn = curves(history)
    assert ("of 12 rows" in label, list(drawn)) == (True, ["0", *map(str, range(3, 12))])


def test_a_long_runs_checkpoint_stays_small():
    tcav = study()
    trainer([tcav]).validate(Model(), pairs(), verbose=False)
    generator, names = (
        np.random.default_rng(0),
        ["score", "magnitude", "effect", "effect_low", "effect_high", "p_value"],
    )
    for epoch in range(1500):
        rows = [
            replace(tcav.report.rows[0], target=n, **dict(zip(names, generator.random(6), strict=True)))
            for n in range(40)
        ]
        tcav.history.add(Moment("fit", epoch, epoch + 1), rows)
    torch.save(state := tcav.state_dict(), file := io.BytesIO())
    assert file.tell() < 2**21
    (loaded := study()).load_state_dict(json.loads(json.dumps(state)))
    kept, whole = loaded.history.to_dicts(), tcav.history.to_dicts()
    assert repr(kept[:4] + kept[-40:]) == repr(whole[:4] + whole[-40:])
    assert len(curves(tcav.history)[1]) == 10


def test_a_reports_page_and_file_have_its_history():
    tcav = study({"<b>$x_</b>": CONCEPTS["busy"]})
    trainer([tcav]).fit(Model(), pairs(), pairs())
    tcav.report.save("report.json")
    loaded = em.TCAVReport.load("report.json")
    assert (loaded, loaded.to_html()) == (tcav.report, tcav.report.to_html())
    assert loaded.to_html().count("<polygon") == 2
    assert "<b>$x_" not in loaded.to_html()
    assert "During training" not in em.TCAVReport(loaded.rows).to_html()


class HeadFirst(nn.Module):
    """Its modules are registered in the reverse of their order, so only a pass shows which come first."""

    def __init__(self):
        super().__init__()
        self.head, self.act, self.body = nn.Linear(16, 3), nn.Tanh(), nn.Linear(10, 16)

    def forward(self, x):
        return self.head(self.act(self.body(x)))


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize(("make", "layer", "first"), [(steps.mlp, "net.1", "0"), (HeadFirst, "net.act", "body")])
def test_fixed_cavs_behind_weights_that_train_are_pointed_out_once(make, layer, first, is_frozen):
    module = steps.module_of(lambda m, b: nn.functional.cross_entropy(m.net(b[0]), b[1]), net=make())
    module.net.get_submodule(first).requires_grad_(not is_frozen)
    run = trainer([tcav := TCAVCallback(layer, cavs=torch.randn(2, 16), targets=[0])])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run.validate(module, steps.batches(), verbose=False)
        run.fit(module, steps.batches(), steps.batches())
    assert sum("fixed `cavs`" in str(x.message) for x in caught) == (not is_frozen)
    if make is steps.mlp and not is_frozen:
        with pytest.warns(UserWarning, match="fixed `cavs`"):
            tcav.setup(run, module, "fit")
