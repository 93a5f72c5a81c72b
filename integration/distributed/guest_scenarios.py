"""What each of two ranks runs to show that a callback leaves training alone: ``guest_scenarios.py SCENARIO...``."""

import sys
import warnings
from datetime import timedelta
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import explainmetrics as em
from explainmetrics.callbacks import AttributionCallback, SparsenessCallback, TCAVCallback
from explainmetrics.model import sizing
from tests.support.faults import STAGES, fitted, guests, with_nan
from tests.support.trainers import close, logged, trainer

_generator = torch.Generator().manual_seed(0)
X, CONCEPT, NEGATIVES = torch.randn(3, 23, 64, generator=_generator) + torch.tensor([0, 1, 0])[:, None, None]
Y = torch.arange(23) % 3
MID_ACCUMULATION = {"accumulate_grad_batches": 2, "val_check_interval": 3}


def failures():
    """Each stage fails on the second rank alone."""
    ddp = {"strategy": "ddp", "devices": 2}
    plain, right = fitted([], **ddp)[0], fitted(guests(), **ddp)[1]
    for stage, keys in STAGES.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            weights, epochs = fitted(guests(log_figures=not keys), stage, **ddp)
        torch.testing.assert_close(weights, plain, rtol=0, atol=0)
        assert epochs == [close(values) for values in with_nan(right, keys)], stage
        assert any("the disk is gone" in str(x.message) for x in caught) == (dist.get_rank() == 0), stage


class FSDPOnCPU(FSDPStrategy):
    """Lightning refuses a CPU only for the exact class."""

    def _setup_model(self, model):
        options = {"device_id": torch.device("cpu"), "mixed_precision": self.mixed_precision_config}
        return FullyShardedDataParallel(model, **options, **self.kwargs)


class DeepSpeedOnCPU(DeepSpeedStrategy):
    root_device = torch.device("cpu", 0)

    def setup_environment(self):
        self.parallel_devices = [torch.device("cpu", index) for index in range(2)]
        DDPStrategy.setup_environment(self)


class Wide(L.LightningModule):
    """It has no `forward`, and its middle layer is larger than those that ZeRO-3 leaves whole."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(64, 401), nn.Tanh(), nn.Linear(401, 401), nn.Tanh(), nn.Linear(401, 3))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.training_step(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.trainer.model.parameters(), 1e-3)


def _ours(strict=True):
    metrics = {"sparseness": em.Sparseness(), "deletion": em.Deletion(steps=3)}
    return [
        AttributionCallback(metrics, log_figures=True, strict=strict),
        SparsenessCallback("integrated_gradients", name="ig", attribute_kwargs={"n_steps": 3}, strict=strict),
        TCAVCallback("net.1", {"c": CONCEPT}, NEGATIVES, targets=range(3), num_runs=2, strict=strict),
    ]


def _trained(strategy, callbacks, precision):
    """Return this rank's weights after two epochs on 23 samples, and the values before and after them."""
    model, data = Wide(), DataLoader(TensorDataset(X, Y), 5)
    run = trainer(callbacks, strategy=strategy(), devices=2, precision=precision, **MID_ACCUMULATION)
    first = {}

    class Noting(L.Callback):
        def on_sanity_check_end(self, run, model):
            first.update(logged(run))

    run.callbacks.append(Noting())
    run.num_sanity_val_steps = float("inf")
    run.fit(model, DataLoader(data.dataset, 3), data)
    return [getattr(x, "ds_tensor", x).detach().clone() for x in run.model.parameters()], first, logged(run)


def _check_strategy(strategy, precision, tolerance):
    plain, *_ = _trained(strategy, [], precision)
    _, first, last = _trained(DDPStrategy, _ours(), precision)
    assert first
    for strict in (True, False):
        weights, *found = _trained(strategy, _ours(strict), precision)
        torch.testing.assert_close(weights, plain, rtol=0, atol=0)
        smooth = [key for key in last if "tcav" not in key or precision == "32-true"]
        for values, right in zip(found, (first, last), strict=True):
            assert {key: values[key] for key in smooth} == close({key: right[key] for key in smooth}, tolerance)
    if precision == "32-true":
        _check_uneven_ranks(strategy, plain, last)


def _check_uneven_ranks(strategy, plain, right):
    """One rank has so little memory that it cuts its batches, and a metric fails on it in each epoch's second batch."""

    class Flaky(em.Sparseness):
        def update(self, attributions):
            assert dist.get_rank() == 0 or not self.num_scored or not ours[0]._run.failures.forgives_any(evaluators())
            super().update(attributions)

    def evaluators():
        return [callback._evaluator for callback in ours]

    ours, before = (
        [*_ours(strict=False), AttributionCallback({"flaky": Flaky()})],
        (sizing._ON_CPU, sizing._MOST_ON_CPU),
    )
    if dist.get_rank():
        sizing._ON_CPU, sizing._MOST_ON_CPU = (1, sizing._ON_CPU[1]), 1
    weights, _, found = _trained(strategy, ours, "32-true")
    sizing._ON_CPU, sizing._MOST_ON_CPU = before
    torch.testing.assert_close(weights, plain, rtol=0, atol=0)
    assert found == close({**right, "val/flaky": torch.nan}, 1e-4)


def fsdp():
    _check_strategy(lambda: FSDPOnCPU(auto_wrap_policy={nn.Linear}), "32-true", 1e-4)
    _check_strategy(lambda: FSDPOnCPU(use_orig_params=False), "bf16-mixed", 0.02)


def fsdp_without_lightning():
    """`evaluate` between two backward passes whose sharded gradients add up."""
    for use_orig_params in (False, True):
        gradients = []
        for measures in (False, True):
            net = FullyShardedDataParallel(Wide().net, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
            for rows in (slice(8), slice(8, 16)):
                nn.functional.cross_entropy(net(X[rows]), Y[rows]).backward()
                if measures:
                    em.evaluate(net, (X, Y), em.Sparseness(), process_group=dist.group.WORLD, progress=False)
            gradients.append([x.grad for x in net.parameters()])
        torch.testing.assert_close(*gradients, rtol=0, atol=0)

    def careless(model, inputs, target):
        model(inputs).sum().backward()
        return inputs.grad

    with pytest.raises(RuntimeError, match=r"autograd\.grad"):
        em.explain(net, X, careless)


def deepspeed(stage):
    from deepspeed.ops import __compatible_ops__

    __compatible_ops__["deepspeed_shm_comm"] = False  # which would have to be compiled
    for precision, tolerance in (("32-true", 1e-4), ("bf16-mixed", 0.02)):
        _check_strategy(lambda: DeepSpeedOnCPU(stage=stage, process_group_backend="gloo"), precision, tolerance)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    for scenario in sys.argv[1:]:
        name, *arguments = scenario.split("=")
        globals()[name](*map(int, arguments))
        Path(f"{scenario}.{dist.get_rank()}").touch()
    dist.destroy_process_group()
