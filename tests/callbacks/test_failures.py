"""A callback is a guest: after the first optimizer step its failures cost NaN, and never the run."""

import gc
import os
import warnings
import weakref
from functools import cache
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from PIL import Image

from explainmetrics.callbacks import SparsenessCallback, TCAVCallback
from tests.support import steps
from tests.support.faults import SPARSENESS, STAGES, Failing, fitted, guests, with_nan
from tests.support.trainers import Model, close, logged, pairs, trainer, validate

SCORING = "evaluation.attributions:AttributionEvaluator._score"


@cache
def untroubled():
    return fitted([])[0], fitted(guests())[1]


@pytest.mark.parametrize("stage", STAGES)
def test_a_failure_at_any_stage_costs_only_its_own_keys_for_one_epoch(stage):
    plain, right = untroubled()
    with pytest.warns(UserWarning, match="the disk is gone") as caught:
        weights, epochs = fitted(guests(log_figures=not STAGES[stage]), stage)
    torch.testing.assert_close(weights, plain, rtol=0, atol=0)
    assert epochs == [close(values) for values in with_nan(right, STAGES[stage])]
    assert sum("strict=True" in str(x.message) for x in caught) == max(1, len(STAGES[stage]))


def test_strict_raises_also_beside_a_callback_that_is_not():
    with pytest.raises(OSError, match="the disk is gone"):
        fitted([SparsenessCallback(strict=True), guests()[1]], SCORING)


def test_a_wrong_set_up_raises_in_the_sanity_check_and_outside_training():
    run = trainer([SparsenessCallback(target=7)])
    with pytest.raises(ValueError, match="7"):
        run.fit(Model(), pairs(), pairs())
    assert run.global_step == 0
    with pytest.raises(ValueError, match="7"):
        validate([SparsenessCallback(target=7)])


def test_one_cause_warns_once_and_its_tensors_are_freed():
    def explainer(model, inputs, target):
        kept.append(weakref.ref(local := torch.zeros(1)))
        raise RuntimeError(f"call {len(kept)} has {local}")

    kept = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _, epochs = fitted([SparsenessCallback(explainer)])
    gc.collect()
    assert [x[SPARSENESS] for x in epochs] == close([torch.nan] * 3)
    assert sum("logs NaN" in str(x.message) for x in caught) == 1
    assert [ref() for ref in kept] == [None] * 3


@pytest.mark.filterwarnings("ignore:.*logs NaN")
def test_a_failed_run_neither_stops_training_nor_is_the_best():
    stopping = EarlyStopping(SPARSENESS, patience=2, min_delta=9)  # no epoch but the first improves
    best = ModelCheckpoint("saved", "{epoch}", SPARSENESS)
    _, epochs = fitted([*guests(), stopping, best], SCORING, max_epochs=9, enable_checkpointing=True)
    assert len(epochs) == 4
    assert "on_validation_end" not in vars(stopping)
    assert Path(best.best_model_path).stem != "epoch=1"


@pytest.mark.filterwarnings("ignore:.*logs NaN")
def test_a_failed_run_is_no_plateau():
    class Scheduled(Model):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": SPARSENESS}}

    (run := trainer([SparsenessCallback(), Failing(SCORING)])).fit(Scheduled(), pairs(), pairs())
    assert (run.optimizers[0].param_groups[0]["lr"], run.lr_scheduler_configs[0].frequency) == (0.05, 1)


@pytest.mark.filterwarnings("ignore:.*logs NaN")
def test_a_failed_study_withdraws_the_last_report():
    _, study = guests()
    trainer([study, Failing("concepts.study.evaluator:summarise")]).fit(Model(), pairs(), pairs())
    assert study.report is None


def table_fit(callbacks, data, **options):
    module = steps.module_of(lambda m, b: torch.nn.functional.cross_entropy(m.net(b[0]), b[1]))
    (run := trainer(callbacks, **options)).fit(module, steps.batches(), data)
    return logged(run)


def test_the_examples_scale_is_checked_once_in_a_run():
    class Growing(L.Callback):
        def on_validation_batch_start(self, run, model, batch, batch_idx):
            batch[0].mul_(100 if run.current_epoch == 1 else 1)

    data = torch.utils.data.DataLoader(list(zip(steps.X, steps.Y, strict=True)), 8)
    study = TCAVCallback("net.1", {"c": steps.CONCEPT}, steps.NEGATIVES, targets=[0], strict=True)
    assert table_fit([Growing(), study], data)["val/tcav/net.1/0/c"] >= 0


def test_concept_images_outlive_their_files():
    class Removing(L.Callback):
        def on_train_epoch_start(self, run, model):
            Path("negatives/3.png").unlink(missing_ok=True)

    for folder in ("concepts/a", "negatives"):
        os.makedirs(folder)
        for number in range(12):
            Image.fromarray(torch.randint(255, (1, 10)).byte().numpy()).save(f"{folder}/{number}.png")
    transform = lambda image: (torch.tensor(np.array(image))[0, :, 0] - 128.0) / 64  # noqa: E731
    study = TCAVCallback("net.1", "concepts", "negatives", targets=[0], transform=transform, strict=True)
    assert table_fit([study, Removing()], steps.batches())["val/tcav/net.1/0/a"] >= 0


def test_figures_with_long_names_get_files_of_their_own():
    ours = [SparsenessCallback(name="稀" * 90 + end, log_figures=True, strict=True) for end in "ab"]
    table_fit(ours, steps.batches(), max_epochs=1, logger=CSVLogger("."))
    assert len(list(Path().rglob("*.png"))) == 2
