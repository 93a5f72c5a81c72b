"""The callbacks for the Hugging Face ``Trainer``, with the options of their twins in ``explainmetrics.callbacks``."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import Dataset, IterableDataset
from transformers import Trainer, TrainerCallback
from typing_extensions import Self

from explainmetrics.adapters.base import with_innermost_forward
from explainmetrics.concepts.study.logged import LoggedStudy
from explainmetrics.core.randomness import in_training_thread
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.types import Data
from explainmetrics.evaluation.evaluator import Evaluator
from explainmetrics.evaluation.loaders import private_copy
from explainmetrics.evaluation.logged import Logged, LoggedAttributions, LoggedSparseness, check_distinct
from explainmetrics.evaluation.own_loop import run
from explainmetrics.model.execution.replay import OutputPicker, Replay
from explainmetrics.model.layers import path_of
from explainmetrics.plots.canvas import pyplot

__all__ = ["AttributionCallback", "SparsenessCallback", "TCAVCallback"]

_NOTES = ("special_tokens_mask", "regions")  # columns that are for us, and that the Trainer drops


class _Attached(TrainerCallback):
    def attach(self, trainer: Trainer) -> Self:
        """Measure in each of the Trainer's evaluations, and add the values to its metrics as ``eval_{key}``."""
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
    """Runs a study on the current weights in each evaluation, and logs ``eval_tcav/{layer}/{target}/{concept}``."""


class _Host(TrainerCallback):
    """Runs all of one Trainer's callbacks after its evaluation loop, before it logs and picks the best checkpoint."""

    def __init__(self, trainer: Trainer) -> None:
        if trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled or trainer.accelerator.parallelism_config:
            raise RuntimeError(
                "The callbacks have not been run under this Trainer's FSDP or tensor parallelism. Evaluate its "
                "checkpoints with `explainmetrics.evaluate`."
            )
        self._trainer, self._callbacks, self._dataset = trainer, list[Logged[Evaluator]](), cast(Any, None)
        self._get_loader, self._loop = trainer.get_eval_dataloader, trainer.evaluation_loop
        vars(trainer).update(get_eval_dataloader=self._noting_dataset, evaluation_loop=self._loop_and_measure)
        trainer.add_callback(self)

    def add(self, callback: Logged[Evaluator]) -> None:
        model, args = cast(nn.Module, self._trainer.model), self._trainer.args
        callback.name_layers(model)
        check_distinct([*self._callbacks, callback], model, "eval_")
        self._callbacks.append(callback)
        monitored = (args.metric_for_best_model or "").removeprefix("eval_")
        if isinstance(callback, LoggedAttributions) and monitored in callback.metrics:
            callback.warn_of_monitor("The Trainer", f"eval_{monitored}", monitored)
            if callback.metrics[monitored].higher_is_better is False and args.greater_is_better:
                warnings.warn(f"Lower is better for {monitored!r}. Set `greater_is_better=False`.", stacklevel=3)

    def _noting_dataset(self, eval_dataset: Any = None) -> object:
        own: Any = self._trainer.eval_dataset
        self._dataset = (
            own[eval_dataset] if isinstance(eval_dataset, str) else own if eval_dataset is None else eval_dataset
        )
        return self._get_loader(eval_dataset)

    def _loop_and_measure(self, dataloader: Any, *args: Any, **kwargs: Any) -> object:
        dataset, self._dataset = self._dataset, None
        output = self._loop(dataloader, *args, **kwargs)
        if dataset is not None and output.metrics is not None:  # and not in `predict`
            output.metrics.update(self._measure(dataloader, dataset, kwargs.get("metric_key_prefix", "eval")))
        return output

    def _measure(self, loader: Any, dataset: Any, prefix: str) -> dict[str, float]:
        trainer, values = self._trainer, dict[str, float]()
        model, epoch = cast(nn.Module, trainer.model), math.ceil(trainer.state.epoch or 0)
        due = [x for x in self._callbacks if not trainer.is_in_train or epoch % x.every_n_epochs == 0]
        monitored = f"eval_{(trainer.args.metric_for_best_model or '').removeprefix('eval_')}"
        if any(f"{prefix}_{key}" == monitored for x in self._callbacks for key in x.log_keys(model)):
            values[monitored] = math.nan  # the Trainer must find it in a skipped epoch too
        if not due:
            return values
        group = dist.group.WORLD if trainer.accelerator.num_processes > 1 else None
        runtime = Runtime.of_group(trainer.args.device, group, progress=False)
        evaluators = [callback.new_evaluator(1, is_trial=False) for callback in due]
        for callback, evaluator in zip(due, evaluators, strict=True):
            evaluator.max_batches = callback.max_batches
            name = "" if callback.module is None else path_of(model, callback.module)
            replay = Replay(name, output=OutputPicker(callback.output)).as_forward()
            evaluator.options = replace(
                evaluator.options, forward=with_innermost_forward(evaluator.options.forward, replay)
            )
            if evaluator.options.tokenizer is None:
                evaluator.options = replace(evaluator.options, tokenizer=_tokenizer_of(trainer))
        with in_training_thread(), runtime.failing_together():
            run(model, _with_notes(loader, dataset), evaluators, runtime, "")
        for callback, evaluator in zip(due, evaluators, strict=True):
            with runtime.failing_together():
                for key, value in callback.results(evaluator, 0, runtime, is_trial=False):
                    values[f"{prefix}_{key}"] = float(value)
                for key, figure in callback.figures(evaluator, 0, runtime) if callback.log_figures else ():
                    folder = Path(trainer.args.output_dir or ".", "figures")
                    folder.mkdir(parents=True, exist_ok=True)
                    figure.savefig(folder / f"{quote(f'{prefix}_{key}', safe='')}-step={trainer.state.global_step}.png")
                    pyplot().close(figure)
            callback.release(finished=True)
        return values


def _tokenizer_of(trainer: Trainer) -> Any:
    holders = trainer.processing_class, trainer.data_collator
    found = (getattr(holder, "tokenizer", holder) for holder in holders)
    return next((x for x in found if hasattr(x, "all_special_ids")), None)


def _with_notes(prepared: Any, original: Any) -> Data:
    """A copy of the Trainer's loader, whose batches also have our columns of the ``original`` dataset."""
    loader = private_copy(prepared)
    is_indexed = not isinstance(loader.dataset, IterableDataset)
    dataset = _RowsWithNotes(loader.dataset, original) if is_indexed else loader.dataset
    vars(loader).update(dataset=dataset, collate_fn=partial(_collated, loader.collate_fn, is_indexed))
    return cast(Data, loader)


class _RowsWithNotes(Dataset[object]):
    def __init__(self, rows: Any, original: Any) -> None:
        self._rows, self._original = rows, original

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> object:
        row = self._rows[index]
        whole = row if self._rows is self._original else self._original[index]
        return row, {name: whole[name] for name in _NOTES if isinstance(whole, Mapping) and name in whole}


def _collated(collate: Callable[[Any], Any], has_notes: bool, items: list[Any]) -> object:
    rows = [item[0] if has_notes else item for item in items]
    notes: list[dict[str, Any]] = [item[1] if has_notes else {} for item in items]
    batch = dict(collate(rows))
    for name in notes[0].keys() - batch.keys():
        values = [torch.as_tensor(note[name]) for note in notes]
        real = batch.get("attention_mask")
        if real is None or values[0].ndim != 1 or all(len(x) == real.shape[1] for x in values):
            batch[name] = torch.stack(values)
        else:  # a value per token, which the collator has padded
            batch[name] = torch.zeros_like(real, dtype=values[0].dtype).masked_scatter_(real != 0, torch.cat(values))
    return batch
