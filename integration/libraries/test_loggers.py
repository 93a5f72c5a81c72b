"""Values and figures in a local MLflow store, in an offline W&B run, and on another file system."""

from pathlib import Path

import fsspec
import lightning as L
import matplotlib.pyplot as plt
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, WandbLogger

import explainmetrics as em
from explainmetrics.callbacks import TCAVCallback
from tests.support.metric_cases import CAVS, INPUTS, MODEL
from tests.support.trainers import (
    NEGATIVES,
    Model,
    X,
    callbacks,
    close,
    expected,
    loader,
    logged,
    pairs,
    trainer,
    validate,
)


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    settings = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true", "WANDB_MODE": "offline"}
    folders = dict.fromkeys(["WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"], str(tmp_path))
    for name, value in {**settings, **folders, "WANDB_ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(name, value)


def mlflow():
    return MLFlowLogger(tracking_uri=Path("mlruns").absolute().as_uri())


def named(*names, targets=(0,)):
    return TCAVCallback("net.1", {name: X + number for number, name in enumerate(names)}, NEGATIVES, targets=targets)


def test_each_mlflow_run_gets_its_values_and_figures():
    for logger in (mlflow(), mlflow()):
        model = Model()
        trainer(callbacks(log_figures=True), logger=logger).fit(model, loader(), loader())
        values = logger.experiment.get_run(logger.run_id).data.metrics
        assert {key: values[key] for key in expected(model)} == close(expected(model))
        figures = [file.path for file in logger.experiment.list_artifacts(logger.run_id, "figures")]
        assert len(figures) == 7  # three in each epoch, and the history from the second on
        assert plt.imread(logger.experiment.download_artifacts(logger.run_id, figures[0])).std() > 0.05


@pytest.mark.filterwarnings("ignore:MLFlow only allows")
def test_names_that_mlflow_keeps_apart_are_logged():
    logger = mlflow()
    found = validate([named("age>60", "age<30", "wing/red", "wing/blue", "a b.c")], logger=logger)
    assert sorted(logger.experiment.get_run(logger.run_id).data.metrics.values()) == close(sorted([*found.values(), 0]))


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (named("条纹"), "would keep"),
        (named("a", targets={"猫": 0}), "would keep"),
        (named("age>60", "age<60"), "both become"),
        (named("wing", "wing/red"), "makes a folder"),
        (named(".."), "would keep"),
        (named("x" * 250), "longer than"),
    ],
)
def test_names_that_mlflow_would_lose_are_refused_before_training(callback, message):
    run = trainer([callback], logger=mlflow(), num_sanity_val_steps=0)
    with pytest.raises(ValueError, match=message):
        run.fit(Model(), pairs(), pairs())
    assert run.global_step == 0


def test_a_wandb_run_gets_any_name_and_the_figures():
    names = ["条纹", "age>60", "age<60", "wing", "wing/red", "a.b", "a"]
    study, logger = named(*names), WandbLogger(offline=True, save_dir=".")
    study.log_figures = True
    try:
        found = validate([study], logger=logger)
        summary = dict(logger.experiment.summary)
    finally:
        logger.experiment.finish()
    assert len(found) == 5 * len(names)
    assert {key: summary[key] for key in found} == close(found)
    (figure,) = Path("wandb").glob("offline-run-*/files/media/images/**/*.png")
    assert plt.imread(figure).std() > 0.05


def test_figures_go_through_fsspec():
    logger = CSVLogger("memory://logs")
    validate(callbacks(log_figures=True), data=loader(), logger=logger)
    assert len(fsspec.filesystem("memory").glob(f"{logger.log_dir}/figures/*.png")) == 3
    assert not list(Path().rglob("*.png"))


def test_a_tcav_score_logs_a_key_per_concept():
    class Logging(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.tcav = em.TCAVScore(MODEL, em.CAVs(CAVS[:2], torch.zeros(2), torch.ones(2), ["striped", "dotted"]), 1)

        def validation_step(self, batch, batch_idx):
            self.tcav.update(batch)

        def on_validation_epoch_end(self):
            self.log_dict(self.tcav.by_name("val/", reset=True))

    run, model = trainer([]), Logging()
    for rows in (INPUTS[:5], INPUTS[5:]):
        run.validate(model, torch.utils.data.DataLoader(rows, 4), verbose=False)
        scores = em.functional.tcav_score(rows, MODEL, CAVS[:2], 1).tolist()
        assert logged(run) == close(dict(zip(["val/striped", "val/dotted"], scores, strict=True)))
