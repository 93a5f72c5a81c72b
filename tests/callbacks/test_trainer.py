"""The callbacks under the Trainer's settings, on one process."""

import subprocess
import sys

import lightning as L
import numpy as np
import pytest
import pytorch_lightning as PL
import torch
import yaml
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import CombinedLoader
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import explainmetrics as em
from explainmetrics.callbacks import AttributionCallback, SparsenessCallback, TCAVCallback
from tests.support.trainers import (
    CONCEPTS,
    NEGATIVES,
    Model,
    Steps,
    X,
    Y,
    callbacks,
    close,
    expected,
    loader,
    logged,
    pairs,
    trained_state,
    trainer,
    validate,
)

pytestmark = pytest.mark.filterwarnings("ignore:Target . has no score")


class StandaloneModel(Steps, PL.LightningModule):
    pass


@pytest.mark.parametrize(("package", "kind"), [(L, Model), (PL, StandaloneModel)])
def test_fit_validate_and_test(package, kind):
    model, ours = kind(), callbacks()
    run = trainer(ours, package)
    run.fit(model, loader(), loader())
    assert logged(run) == close(expected(model))
    assert logged(run) != close(expected(kind()))
    assert run.validate(model, loader(slice(9)), verbose=False) == [close(expected(model, slice(9)))]
    assert run.test(model, loader(), verbose=False) == [close(expected(model, stage="test"))]
    assert [row.num_samples for row in ours[1].report.rows[::2]] == [12, 10, 1]
    assert validate(SparsenessCallback(), model, package=package) == close(
        {"val/sparseness": logged(run)["test/sparseness"]}
    )


@pytest.mark.parametrize("key", ["val/sparseness", "val/tcav/net.1/0/busy"])
def test_checkpoints_and_early_stopping_follow_the_keys(key):
    history, best = [], ModelCheckpoint(monitor=key, mode="max")
    record = LambdaCallback(on_validation_end=lambda run, _: history.append(logged(run)[key]))
    stop = EarlyStopping(key, min_delta=1, patience=3)
    run = trainer([best, stop, record, *callbacks()], max_epochs=9, enable_checkpointing=True, num_sanity_val_steps=0)
    run.fit(Model(), loader(), loader())
    assert len(history) == 4
    assert expected(Model.load_from_checkpoint(best.best_model_path))[key] == close(max(history))


def test_training_is_bit_identical():
    def noisy(model, inputs, target):
        model.zero_grad()
        model(inputs + torch.randn_like(inputs)).sum().backward()
        return inputs.grad

    shuffled = DataLoader(NEGATIVES, batch_size=4, shuffle=True)
    extra = [
        SparsenessCallback(noisy, name="noisy", unpack=lambda batch: batch[:2]),
        TCAVCallback("net.5", CONCEPTS, shuffled, targets=[0], unpack=lambda batch: batch[:2], name="other"),
    ]
    torch.testing.assert_close(trained_state(callbacks() + extra), trained_state([]), rtol=0, atol=0)


@pytest.mark.parametrize(
    "wrap", [list, lambda x: dict(zip("ab", x, strict=True)), lambda x: CombinedLoader(x, "sequential")]
)
def test_several_loaders(wrap):
    ours, parts = callbacks(), [slice(9), slice(3, None)]
    first, second = (expected(Model(), rows, suffix=f"/dataloader_idx_{i}") for i, rows in enumerate(parts))
    assert validate(ours, data=wrap([loader(rows) for rows in parts])) == close(first | second)
    assert [report.rows[0].num_samples for report in ours[1].reports] == [5, 10]


@pytest.mark.parametrize(
    ("options", "samples", "runs"),
    [
        ({"num_sanity_val_steps": -1}, 23, 2),
        ({"val_check_interval": 2}, 23, 6),
        ({"limit_val_batches": 2}, 8, 2),
        ({"limit_val_batches": 0.5}, 12, 2),
        ({"fast_dev_run": True}, 4, 1),
        ({"inference_mode": False}, 23, 2),
    ],
)
def test_each_run_scores_its_own_samples_on_the_current_weights(options, samples, runs):
    checked = []

    def check(run, model):
        if not run.sanity_checking:
            checked.append(logged(run) == close(expected(model, slice(samples))))

    trainer([*callbacks(), LambdaCallback(on_validation_end=check)], **options).fit(Model(), loader(), loader())
    assert checked == [True] * runs


def test_max_batches():
    assert validate(callbacks(max_batches=2), data=loader()) == close(expected(Model(), slice(8)))


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-true", "64-true"])
def test_precisions(precision):
    model, seen, exact = Model(), set(), expected(Model())
    model.net[5].register_forward_hook(lambda _, args, output: seen.add(output.dtype))
    found = validate(callbacks(), model, loader(), precision=precision)
    assert seen == {{"bf": torch.bfloat16, "16": torch.float16, "64": torch.float64}[precision[:2]]}
    assert found.keys() == exact.keys()
    smooth = [key for key in exact if "tcav_p" not in key]
    assert [found[key] for key in smooth] == close([exact[key] for key in smooth], 1e-6 if "64" in precision else 0.05)


def test_float16_gradients_that_would_underflow():
    def faint():
        model = Model()
        model.net[5].weight.data *= 1e-3
        model.net[7].weight.data *= 1e-4 * 8
        model.net[0].weight.data *= 0.05
        return model

    x = X.half().requires_grad_()
    assert (torch.autograd.grad(faint().half().eval()(x)[:, 0].sum(), x)[0] == 0).float().mean() > 0.9
    found = validate([SparsenessCallback()], faint(), precision="16-true")
    assert found == close(validate([SparsenessCallback()], faint()), 2e-3)


def test_two_callbacks_of_a_class():
    both = [SparsenessCallback(), SparsenessCallback("input_x_gradient", name="product")]
    layers = [TCAVCallback(layer, CONCEPTS, NEGATIVES, targets=[0]) for layer in ("net.1", "net.5")]
    alone = [validate([callback]) for callback in both + layers]
    # A study on its own skips the other classes' rows, which moves the last bits of a continuous figure.
    right = {key: close(value) if "effect" in key else value for values in alone for key, value in values.items()}
    assert validate(both + layers) == right


@pytest.mark.parametrize(
    "make",
    [
        lambda: [SparsenessCallback(), SparsenessCallback("input_x_gradient")],
        lambda: [SparsenessCallback(), AttributionCallback({"sparseness": em.Complexity()})],
        lambda: [TCAVCallback("net.1", CONCEPTS, targets=[target]) for target in (0, 1)],
        lambda: [TCAVCallback("net.1", CONCEPTS, targets=[0], seed=seed) for seed in (0, 1)],
        lambda: [TCAVCallback("net.1", {"b/c": X, "c": -X}, targets={"a": 0, "a/b": 1})],
    ],
)
def test_a_clash_of_keys_is_refused(make):
    with pytest.raises(ValueError, match="`name` of its own"):
        validate(make())


def test_resuming():
    whole, first = trainer(callbacks(), max_epochs=2), trainer(before := callbacks(), max_epochs=1)
    for run in (whole, first):
        torch.manual_seed(0)
        model = Model()
        model.net[4].p = 0
        run.fit(model, loader(), loader())
    first.save_checkpoint("first.ckpt")
    after, restored = callbacks(), []
    resumed = trainer([*after, LambdaCallback(on_train_start=lambda *_: restored.append(after[1].report))])
    resumed.fit(model, loader(), loader(), ckpt_path="first.ckpt")
    assert restored == [before[1].report]
    assert logged(resumed) == logged(whole)

    without_us = "import sys, torch; sys.modules['explainmetrics'] = None; torch.load('first.ckpt', weights_only=True)"
    subprocess.run([sys.executable, "-c", without_us], check=True, timeout=120)
    assert torch.load("first.ckpt", weights_only=True)["state_dict"].keys() == Model().state_dict().keys()


def test_the_cli_builds_callbacks_from_yaml(tmp_path, monkeypatch):
    for name, examples in {**CONCEPTS, "negatives": NEGATIVES}.items():
        torch.save(examples, f"{name}.pt")
    em.CAVs(torch.eye(80)[:1], torch.zeros(1), torch.ones(1), ["corner"]).save("cavs.pt")
    config = """
    - class_path: explainmetrics.callbacks.SparsenessCallback
      init_args: {explainer: captum.attr.Saliency, target: label, attribute_kwargs: {abs: false}}
    - class_path: explainmetrics.callbacks.AttributionCallback
      init_args:
        metrics: {deletion: {class_path: explainmetrics.Deletion, init_args: {steps: 3}}}
        explainer: saliency
    - class_path: explainmetrics.callbacks.TCAVCallback
      init_args:
        layer: net.1
        concepts: {bright: bright.pt, busy: busy.pt}
        negatives: negatives.pt
        targets: [0, 1, 2]
    - class_path: explainmetrics.callbacks.TCAVCallback
      init_args: {layer: [net.1], cavs: cavs.pt, targets: {even: 0}}
    """
    settings = {"callbacks": yaml.safe_load(config), "accelerator": "cpu", "enable_progress_bar": False}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"trainer": settings}))
    monkeypatch.setattr(sys, "argv", ["train.py", "--config", "config.yaml"])
    cli = LightningCLI(Model, run=False)
    (found,) = cli.trainer.validate(cli.model, pairs(), verbose=False)
    corner = em.layer_gradients(Model(), "net.1", X[Y == 0], 0)[:, 0, 0, 0]
    wanted = expected(Model()) | {"val/tcav/net.1/even/corner": (corner > 0).float().mean().item()}
    del wanted["val/mass"]
    assert found == close(wanted)


def grey_tensor(image):
    return torch.tensor(np.array(image))[None, ..., 0] / 32 - 4


def test_the_cli_reads_folders_of_images(tmp_path, monkeypatch):
    pixels = {name: ((x + 4) * 32).clamp(0, 255).byte() for name, x in {**CONCEPTS, "random": NEGATIVES}.items()}
    for name, images in pixels.items():
        (folder := tmp_path / ("concepts" if name in CONCEPTS else "") / name).mkdir(parents=True)
        for number, image in enumerate(images):
            Image.fromarray(image[0].numpy()).save(folder / f"{number:02}.png")
    arguments = {"layer": "net.1", "concepts": "concepts", "negatives": "random", "targets": [0, 1]}
    arguments |= {"transform": f"{__name__}.grey_tensor", "log_rows": [[1, "busy"]]}
    callback = {"class_path": "explainmetrics.callbacks.TCAVCallback", "init_args": arguments}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"trainer": {"callbacks": [callback], "accelerator": "cpu"}}))
    monkeypatch.setattr(sys, "argv", ["train.py", "--config", "config.yaml"])
    cli = LightningCLI(Model, run=False)
    (found,) = cli.trainer.validate(cli.model, pairs(), verbose=False)
    bright, busy, negatives = (images / 32 - 4 for images in pixels.values())
    row = em.run_tcav(Model(), "net.1", {"bright": bright, "busy": busy}, negatives, (X, Y), targets=[0, 1]).rows[3]
    wanted = {
        "tcav": row.score,
        "tcav_effect": row.effect,
        "tcav_p": row.p_adjusted,
        "tcav_specific": float(row.specific),
    }
    wanted = {f"val/{key}/net.1/1/busy": value for key, value in wanted.items()}
    assert found == close({**wanted, "val/cav_accuracy/net.1/busy": row.accuracy})


def test_a_summary_in_place_of_the_rows_and_the_impact():
    options = {"targets": range(3), "impact": True}
    rows = em.run_tcav(Model(), "net.1", CONCEPTS, NEGATIVES, (X, Y), **options).rows
    counts = {name: sum(getattr(row, name) for row in rows) for name in ("significant", "specific")}
    assert counts["significant"]
    summary = TCAVCallback("net.1", CONCEPTS, NEGATIVES, log_rows="summary", **options)
    assert validate([summary]) == {f"val/tcav_summary/net.1/{name}": count for name, count in counts.items()}
    found = validate([SparsenessCallback(), TCAVCallback("net.1", CONCEPTS, NEGATIVES, **options)])
    assert [found[f"val/tcav_impact/net.1/{row.target}/{row.concept}"] for row in rows] == close(
        [x.impact for x in rows]
    )
    with pytest.raises(ValueError, match="pairs of one of the targets"):
        TCAVCallback("net.1", CONCEPTS, NEGATIVES, log_rows=[(0, "dull")], **options)


def test_concept_batches_get_the_same_hooks_as_validation_batches():
    class Scaling(Model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] / 8, *batch[1:]

    def raw(x):
        return TensorDataset(x * 8, torch.zeros(len(x)))

    concepts = {name: raw(x) for name, x in CONCEPTS.items()}
    callback = TCAVCallback("net.1", concepts, raw(NEGATIVES), targets=range(3))
    found = validate([callback], Scaling(), DataLoader(TensorDataset(X * 8, Y), batch_size=4))
    assert found == close({key: value for key, value in expected(Model()).items() if "cav" in key})
    with pytest.raises(ValueError, match="may or may not need your batch transfer hooks"):
        validate([TCAVCallback("net.1", concepts, TensorDataset(NEGATIVES), targets=[0])], Scaling())


def test_a_step_that_caches_or_edits_its_batch_changes_nothing():
    class Untidy(Model):
        cache = None

        def forward(self, x):
            self.cache = torch.ones(3) if self.cache is None else self.cache
            return self.net(x) * self.cache

        def validation_step(self, batch, batch_idx):
            self(batch[0])
            batch[0].zero_()

    assert validate(callbacks(), Untidy(), loader()) == close(expected(Model()))


def test_a_dead_layer_logs_nan_and_training_goes_on():
    model = Model()
    nn.init.constant_(model.net[1].bias, -1e3)
    with pytest.warns(UserWarning, match="dead layer"):
        found = validate([TCAVCallback("net.2", CONCEPTS, NEGATIVES, targets=[0])], model)
    assert list(found.values()) == close([torch.nan, torch.nan, torch.nan, 0, torch.nan] * 2)


@pytest.mark.parametrize("name", ["XLAStrategy", "XLAFSDPStrategy"])
def test_strategies_without_right_gradients_are_refused(name):
    # These need other hardware, so a subclass of DDP stands in under their name.
    run = trainer([], strategy=type(name, (DDPStrategy,), {})())
    for callback in callbacks():
        with pytest.raises(RuntimeError, match=rf"under {name}: .*gradients=\.\.\."):
            callback.setup(run, Model(), "fit")


def test_loops_that_hide_the_batches_are_refused():
    class Pulling(Model):
        def validation_step(self, dataloader_iter):
            next(dataloader_iter)

    with pytest.raises(RuntimeError, match="dataloader_iter"):
        validate([SparsenessCallback()], Pulling())
    with pytest.raises(RuntimeError, match="list or dict"):
        validate([SparsenessCallback()], data=CombinedLoader([pairs(), pairs()], "max_size_cycle"))


def test_an_unknown_layer_is_refused_before_training():
    run = trainer([TCAVCallback("net.11", CONCEPTS, targets=[0])], num_sanity_val_steps=0)
    with pytest.raises(ValueError, match=r"Did you mean 'net\.1'"):
        run.fit(Model(), pairs(), pairs())
    assert run.global_step == 0


def test_weights_that_are_swapped_in_for_validation_are_the_ones_measured():
    averaged = Model()
    nn.init.normal_(averaged.net[0].weight)

    class Swapping(Model):
        def on_validation_epoch_start(self):
            self.load_state_dict(averaged.state_dict())

    assert validate(callbacks(), Swapping(), loader()) == close(expected(averaged))


def lazy():
    model = Model()
    model.net[0], model.net[7] = nn.LazyConv2d(5, 3), nn.LazyLinear(3)
    return model


def quantised():
    model = Model()
    model.net.insert(6, torch.ao.quantization.FakeQuantize())
    return model


@pytest.mark.parametrize("make", [lazy, quantised])
@pytest.mark.parametrize("order", [1, -1])
def test_models_that_change_in_eval_mode_train_the_same(make, order):
    torch.testing.assert_close(trained_state(callbacks()[::order], make()), trained_state([], make()), rtol=0, atol=0)


def test_a_monitor_is_told_if_its_metric_does_not_compare_across_checkpoints(recwarn):
    def warned(key):
        ours = AttributionCallback({"deletion": em.Deletion(), "deletion_alone": em.SingleDeletion()})
        ours.setup(trainer([ours, EarlyStopping(key)]), Model(), "fit")
        return [str(warning.message) for warning in recwarn if "does not compare" in str(warning.message)]

    assert not warned("val/deletion_alone")
    assert warned("val/deletion")[0].startswith("EarlyStopping monitors 'val/deletion'")


def test_a_report_names_its_own_layer_though_the_pass_is_shared():
    tcav = TCAVCallback("net.1", CONCEPTS, NEGATIVES, targets=[0])
    validate([SparsenessCallback(layer="net.0"), tcav], data=pairs())
    assert "at 'net.1';" in " ".join(str(tcav.report).split())
