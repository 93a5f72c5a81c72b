"""Failures that are injected into each stage of a callback's work, in the second of three epochs."""

from contextlib import ExitStack
from pkgutil import resolve_name
from unittest import mock

import lightning as L
import torch

from explainmetrics.callbacks import SparsenessCallback, TCAVCallback
from tests.support.trainers import CONCEPTS, NEGATIVES, Model, logged, pairs, trainer

SPARSENESS, TCAV = "val/sparseness", "val/tcav/net.1/0/busy"
BOTH = (SPARSENESS, TCAV)

# A function of ours, and the keys that are NaN when it fails.
STAGES = {
    "data.loading.source:Source.__init__": BOTH,
    "callbacks.step.watcher:StepWatcher.__init__": BOTH,
    "callbacks.step.watcher:StepWatcher._finish": BOTH,
    "callbacks.step.planner:Planner.plan": BOTH,
    "data.loading.source:Source.advance": BOTH,
    "callbacks.step.follower:Follower.read": BOTH,
    "model.probing.probe:Probe.run": BOTH,
    "concepts.study.example_passes:ExamplePasses._pooled": (TCAV,),
    "concepts.study.directions:FittedDirections.__init__": (TCAV,),
    "model.execution.gradients:Differentiator.of_columns": BOTH,
    "evaluation.attributions:AttributionEvaluator._score": (SPARSENESS,),
    "concepts.study.gradient_sums:GradientSums.update": (TCAV,),
    "evaluation.attributions:AttributionEvaluator.raise_deferred_errors": (SPARSENESS,),
    "data.loading.source:Source.finish": BOTH,
    "evaluation.attributions:AttributionEvaluator.compute": (SPARSENESS,),
    "concepts.study.evaluator:summarise": (TCAV,),
    "evaluation.logged:LoggedAttributions.figures": (),
}


class Failing(L.Callback):
    """Makes one stage raise during the second epoch, on the last rank, and keeps what each epoch has logged."""

    def __init__(self, stage):
        self.stage, self.epochs, self.patches = stage, [], ExitStack()

    def on_train_epoch_start(self, run, model):
        if self.stage and run.current_epoch == 1 and run.global_rank == run.world_size - 1:
            module, path = self.stage.split(":")
            owner, _, name = path.rpartition(".")
            target = resolve_name(f"explainmetrics.{module}:{owner}".rstrip(":"))
            self.patches.enter_context(mock.patch.object(target, name, side_effect=OSError("the disk is gone")))

    def on_validation_end(self, run, model):
        self.patches.close()
        self.epochs += [] if run.sanity_checking else [{key: logged(run).get(key) for key in BOTH}]

    def on_exception(self, run, model, exception):
        self.patches.close()


def guests(**options):
    study = TCAVCallback("net.1", {"busy": CONCEPTS["busy"]}, NEGATIVES, targets=[0], num_runs=2, **options)
    return [SparsenessCallback(**options), study]


def fitted(callbacks, stage=None, **options):
    """Return the final weights with the next random draw, and each epoch's values."""
    L.seed_everything(0, verbose=False)
    model, failing = Model(), Failing(stage)
    run = trainer([*callbacks, failing], **{"max_epochs": 3, "num_sanity_val_steps": 0, **options})
    run.fit(model, pairs(slice(8)), pairs(slice(11)))
    return {**model.state_dict(), "draw": torch.rand(1)}, failing.epochs


def with_nan(epochs, keys):
    return [{**values, **dict.fromkeys(keys if number == 1 else (), torch.nan)} for number, values in enumerate(epochs)]
