"""The callbacks for the Hugging Face ``Trainer``, with the same options as those in ``explainmetrics.callbacks``."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat, cast

import torch.distributed as dist
from torch import nn
from torch.utils.data import IterableDataset
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback
from typing_extensions import Self

from explainmetrics.adapters.base import with_innermost_forward
from explainmetrics.concepts.study.history import TCAVHistory
from explainmetrics.concepts.study.logged import LoggedStudy
from explainmetrics.core.randomness import in_training_thread, keep_random_state
from explainmetrics.core.runtime import Runtime
from explainmetrics.evaluation.logged import Logged, LoggedAttributions, LoggedSparseness, Moment, check_distinct
from explainmetrics.evaluation.loop.evaluator import Evaluator
from explainmetrics.evaluation.loop.failures import Failures
from explainmetrics.evaluation.loop.own_loop import run
from explainmetrics.huggingface.dropped_columns import collation_of, with_dropped_columns
from explainmetrics.model.execution.replay import OutputPicker, Replay
from explainmetrics.model.layers import path_of
from explainmetrics.plots.canvas import figure_file, pyplot

if TYPE_CHECKING:
    from matplotlib.figure import Figure


_STATE_KEY = "explainmetrics"


class _Attached(TrainerCallback):
    """The base class of callbacks that are added with :meth:`attach`. Passing one in ``callbacks`` raises."""

    def attach(self, trainer: Trainer) -> Self:
        """Run in each of the Trainer's evaluations, and add ``eval_{key}`` to its metrics. Return this callback."""
        host = next((x for x in trainer.callback_handler.callbacks if isinstance(x, _Host)), None) or _Host(trainer)
        host.add(cast(Logged[Evaluator], self))
        return self

    def on_init_end(self, *args: object, **kwargs: object) -> None:
        raise TypeError(
            "The Trainer shows its callbacks no batches, and logs before it calls them. Leave this one out of "
            f"`callbacks`, and call `{type(self).__name__}(...).attach(trainer)`."
        )

    on_train_begin = on_evaluate = on_init_end


class AttributionCallback(LoggedAttributions, _Attached):
    """Explains each evaluated batch once, and logs every metric as ``eval_{name}``."""


class SparsenessCallback(LoggedSparseness, AttributionCallback):
    """Logs the mean Gini index of the model's explanations as ``eval_{name}``."""


class TCAVCallback(LoggedStudy, _Attached):
    """Runs TCAV on the current weights in each evaluation, and logs ``eval_tcav/{layer}/{target}/{concept}``."""


class _Host(TrainerCallback):
    """Runs our callbacks after a Trainer's evaluation loop, before it logs and picks the best checkpoint."""

    def __init__(self, trainer: Trainer) -> None:
        if trainer.is_fsdp_xla_enabled or getattr(trainer.accelerator, "parallelism_config", None):
            raise RuntimeError(
                "The callbacks have not been run under XLA's FSDP or a `parallelism_config`. Evaluate this Trainer's "
                "checkpoints with `explainmetrics.evaluate`."
            )
        self._trainer, self._callbacks = trainer, list[Logged[Evaluator]]()
        self._evaluated: tuple[object, object] = None, None  # the latest evaluation loader, and its dataset
        self._keys: dict[Logged[Evaluator], list[str]] = {}  # the keys that each callback has logged
        self._get_loader, self._loop = trainer.get_eval_dataloader, trainer.evaluation_loop
        vars(trainer).update(
            get_eval_dataloader=self._get_loader_and_note_dataset, evaluation_loop=self._loop_and_measure
        )
        trainer.add_callback(self)

    def add(self, callback: Logged[Evaluator]) -> None:
        """Register a callback. Raise if its keys collide, and warn if it is unsuited to picking the best model."""
        model, args = cast(nn.Module, self._trainer.model), self._trainer.args
        callback.name_layers(model)
        check_distinct([*self._callbacks, callback], model, "eval_")
        self._callbacks.append(callback)
        monitored = (args.metric_for_best_model or "").removeprefix("eval_")
        if isinstance(callback, LoggedAttributions) and monitored in callback.metrics:
            callback.warn_if_not_comparable("The Trainer", f"eval_{monitored}", monitored)
            if callback.metrics[monitored].higher_is_better is False and args.greater_is_better:
                warnings.warn(f"Lower is better for {monitored!r}. Set `greater_is_better=False`.", stacklevel=3)

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        """Run one batch of each evaluation dataset, so that a wrong setup raises before the first optimizer step."""
        trainer, stored = self._trainer, cast(Any, self._trainer.state.stateful_callbacks).get(_STATE_KEY, {})
        for study in self._studies():
            study.prepare_for_training(cast(nn.Module, trainer.model), warns=trainer.is_world_process_zero())
            if study.state_key in stored and trainer.state.global_step:
                study.history = TCAVHistory.from_document(stored[study.state_key])
        datasets: Any = trainer.eval_dataset
        for name in datasets if isinstance(datasets, dict) else [] if datasets is None else [None]:
            dataset = datasets if name is None else datasets[name]
            if dataset is trainer.train_dataset and isinstance(dataset, IterableDataset):
                continue  # the stream may not restart, and training needs it
            with keep_random_state(trainer.args.device):
                loader = self._get_loader(name)
            self._measure(self._callbacks, loader, dataset, "", is_trial=True)

    def _studies(self) -> list[LoggedStudy]:
        return [x for x in self._callbacks if isinstance(x, LoggedStudy)]

    def _get_loader_and_note_dataset(self, eval_dataset: Any = None) -> object:
        """Wrap ``get_eval_dataloader`` to remember the DataLoader and the dataset that it was made from."""
        default: Any = self._trainer.eval_dataset
        dataset = (
            default[eval_dataset]
            if isinstance(eval_dataset, str)
            else default
            if eval_dataset is None
            else eval_dataset
        )
        self._evaluated = self._get_loader(eval_dataset), dataset
        return self._evaluated[0]

    def _loop_and_measure(self, dataloader: Any, *args: Any, **kwargs: Any) -> object:
        """Wrap ``evaluation_loop`` to add the callbacks' values to its metrics."""
        (loader, dataset), self._evaluated = self._evaluated, (None, None)
        trainer, output = self._trainer, self._loop(dataloader, *args, **kwargs)
        if loader is dataloader and output.metrics is not None:  # `predict` runs this loop too, on another loader
            prefix, epoch = kwargs.get("metric_key_prefix", "eval"), math.ceil(trainer.state.epoch or 0)
            due = [x for x in self._callbacks if not trainer.is_in_train or epoch % x.every_n_epochs == 0]
            values = self._measure(due, loader, dataset, prefix, is_trial=False) if due else {}
            output.metrics.update(values | self._missing_monitor_value(values, prefix))
            # The Trainer writes this into each checkpoint, and reads it back when it resumes.
            if histories := {study.state_key: study.history.to_document() for study in self._studies()}:
                cast(Any, trainer.state.stateful_callbacks)[_STATE_KEY] = histories
        return output

    def _missing_monitor_value(self, values: Mapping[str, float], prefix: str) -> dict[str, float]:
        """Return NaN for ``metric_for_best_model`` if it is one of our keys and the run was skipped or failed.

        The Trainer requires the key. Such a run must not use up early stopping's patience, so its counter is lowered.
        """
        trainer = self._trainer
        monitored = f"eval_{(trainer.args.metric_for_best_model or '').removeprefix('eval_')}"
        keys = (f"{prefix}_{key}/" for x in self._callbacks for key in x.log_keys(cast(nn.Module, trainer.model)))
        if not math.isnan(values.get(monitored, math.nan)) or not f"{monitored}/".startswith(tuple(keys)):
            return {}
        for stopping in trainer.callback_handler.callbacks:
            if isinstance(stopping, EarlyStoppingCallback):
                stopping.early_stopping_patience_counter -= 1  # its check adds one
        return {monitored: math.nan}

    def _measure(
        self, callbacks: Sequence[Logged[Evaluator]], loader: Any, dataset: Any, prefix: str, *, is_trial: bool
    ) -> dict[str, float]:
        """Run ``callbacks`` on a DataLoader, and return their values by log key. A failed callback's are NaN."""
        trainer, values = self._trainer, dict[str, float]()
        model, in_training = cast(nn.Module, trainer.model), trainer.is_in_train and not is_trial
        group = dist.group.WORLD if trainer.accelerator.num_processes > 1 else None
        runtime = Runtime.of_group(trainer.args.device, group, progress=False)
        due = {self._new_evaluator(x, in_training=in_training, is_trial=is_trial): x for x in callbacks}
        failures = Failures(runtime, [x for x in due if in_training and not due[x].strict])

        def show(_: int, key: str, figure: "Figure") -> None:
            try:
                (folder := Path(trainer.args.output_dir or ".", "figures")).mkdir(parents=True, exist_ok=True)
                figure.savefig(folder / figure_file(f"{prefix}_{key}", trainer.state.global_step))
            finally:
                pyplot().close(figure)

        with in_training_thread():
            with failures.on_all_ranks(*due):
                tokenizer, regions = _tokenizer_of(trainer), any(evaluator.needs_regions for evaluator in due)
                data = with_dropped_columns(loader, dataset, tokenizer, trainer.label_names, regions=regions)
                columns = trainer._signature_columns if trainer.args.remove_unused_columns else None
                collating = replace(runtime, collation=collation_of(loader, columns))
                run(model, data, list(due), collating, "", failures=failures)
            moment = None if is_trial else self._moment(prefix)
            for evaluator, callback in due.items():
                missing = dict.fromkeys(self._keys.get(callback) or callback.log_keys(model), math.nan)
                results = callback.conclude(evaluator, 1, failures, runtime, show, moment)
                callback_values: Mapping[str, SupportsFloat] = missing if results is None else results[0]
                self._keys[callback] = list(callback_values)
                values |= {f"{prefix}_{key}": float(value) for key, value in callback_values.items()}
        return values

    def _moment(self, prefix: str) -> Moment:
        """Return the stage, epoch, step and dataset index of the evaluation whose keys have this ``prefix``."""
        trainer = self._trainer
        names = [f"eval_{name}" for name in trainer.eval_dataset] if isinstance(trainer.eval_dataset, dict) else []
        stage = "test" if not prefix.startswith("eval") else "fit" if trainer.is_in_train else "validate"
        loader = names.index(prefix) if prefix in names else 0
        return Moment(stage, trainer.state.epoch or 0, trainer.state.global_step, loader)

    def _new_evaluator(self, callback: Logged[Evaluator], *, in_training: bool, is_trial: bool) -> Evaluator:
        if not in_training:
            callback.reset_setup_checks()
        evaluator, model = callback.new_evaluator(1, is_trial=is_trial), cast(nn.Module, self._trainer.model)
        evaluator.max_batches, options = 1 if is_trial else callback.max_batches, evaluator.options
        name = "" if callback.module is None else path_of(model, callback.module)
        replay = Replay(name, output=OutputPicker(callback.output))
        forward = with_innermost_forward(options.forward, replay.as_forward())
        tokenizer = _tokenizer_of(self._trainer) if options.tokenizer is None else options.tokenizer
        evaluator.options = replace(options, forward=forward, tokenizer=tokenizer)
        return evaluator


def _tokenizer_of(trainer: Trainer) -> Any:
    """Return the tokenizer of the Trainer's ``processing_class`` or data collator, or None."""
    holders = trainer.processing_class, trainer.data_collator
    candidates = (getattr(holder, "tokenizer", holder) for holder in holders)
    return next((x for x in candidates if hasattr(x, "all_special_ids")), None)
