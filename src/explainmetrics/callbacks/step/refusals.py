"""The errors for a step that cannot be followed. Each says what the step does, and gives the code to add.

The suggested code has no lambda, so that it also works where a function must be importable.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from explainmetrics.callbacks.step.record import Call, Loss, StepRecord
from explainmetrics.data.objects import Path
from explainmetrics.model.execution.calling import is_from_the_model
from explainmetrics.model.execution.replay import OutputPicker

STEP = "The step"


class UnclearStep(ValueError):
    """The step does not identify a single model or output. The planner may still fall back on ``forward``."""


@contextmanager
def explaining_model_errors(what: str) -> Iterator[None]:
    """Re-raise an error from inside the user's model with a message that it came from the callback's own pass."""
    try:
        yield
    except Exception as error:
        if not is_from_the_model(error):
            raise
        raise RuntimeError(
            f"The callback's own pass through {what} failed with {type(error).__name__}: {error}\nUnlike the step's, "
            "that pass takes gradients, and may have other rows and changed inputs. If the model must be called in "
            f"another way for that, pass {_own_forward()} its scores."
        ) from error


def _own_forward(body: str = "...") -> str:
    """Return the advice to pass a ``forward`` function that returns ``body``."""
    return f"`forward=predict`, with `def predict(module, inputs): return {body}`"


def _own_output(body: str) -> str:
    """Return the advice to pass an ``output`` function that returns ``body``."""
    return f"`output=pick`, with `def pick(result): return {body}`"


def _listed(calls: Sequence[Call]) -> str:
    """Return the calls as a list in words, such as "`self.a` 2 times and `self.b`"."""
    counts = Counter(map(str, calls))
    names = [name if count == 1 else f"{name} {count} times" for name, count in counts.items()]
    return " and ".join(filter(None, [", ".join(names[:-1][:8]), *names[-1:]]))


def _expression(picker: OutputPicker) -> str:
    """Return the code that selects the picker's output from ``result``, such as ``result['logits']``."""
    path = picker.path if picker.choice is None or callable(picker.choice) else (picker.choice,)
    return "result" + "".join(f"[{key!r}]" for key in path)


def no_single_model(record: StepRecord, candidates: Sequence[Call]) -> UnclearStep:
    """Return the error for a step in which none or several of the calls could be the whole model."""
    calls = record.outermost if any(x.parent is None for x in candidates) else record.calls[1:]
    problem = f"{STEP} calls {_listed(calls)}, and none of these calls is the whole model."
    complete = [call for call in candidates if not call.takes_outputs]
    if len(candidates) > 1 and len({call.name for call in complete}) == len(candidates):
        names = " or ".join(f'`module="{call.name}"`' for call in complete[:4])
        return UnclearStep(f"{STEP} calls {_listed(calls)}, and any could be the model. Choose one: {names}.")
    if len({call.name for call in calls}) == 1:
        return in_windows(calls)
    chain = "inputs"
    for call in calls[:4]:
        chain = f"module.{call.name}({chain})" if call.name else f"module({chain})"
    return UnclearStep(
        f"{problem} Say how the inputs become the output: pass {_own_forward(chain)}, or put that into the module's "
        f'`forward`. To explain one call alone, name it, as in `module="{candidates[-1].name}"`.'
    )


def in_windows(calls: Sequence[Call]) -> UnclearStep:
    """Return the error for a step that calls the model on windows, views or chunks of each sample."""
    return UnclearStep(
        f"{STEP} calls {_listed(calls)} on windows, views or chunks of the batch, and one of those is not the model's "
        f"output for a sample. Pass {_own_forward()} that output for whole inputs."
    )


def feeds_a_head(call: Call) -> UnclearStep:
    """Return the error for a call that seems to be only a backbone."""
    return UnclearStep(
        f"{STEP} goes on to multiply the output of {call} with other values, so that call seems to be a backbone. Pass "
        f'{_own_forward()} the final scores, or confirm with `module="{call.name}"`.'
    )


def named_module(record: StepRecord, name: str, count: int) -> ValueError:
    """Return the error for a ``module`` option whose module is not called exactly once."""
    actual = f"calls it {count} times" if count else f"calls only {_listed(record.outermost)}"
    return ValueError(
        f"`module={name!r}` needs one call of that module, and the step {actual}. Name a module that it calls once, or "
        f"pass {_own_forward(f'module.{name}(inputs)')}."
    )


def several_outputs(call: Call, paths: Sequence[Path], reason: str) -> UnclearStep:
    if not paths:
        return UnclearStep(
            f"{STEP} calls {call}, which returns no float tensor with a row per sample. Name the submodule that "
            f'returns the scores, as in `module="net"`, or pass {_own_forward()} them.'
        )
    names = ", ".join(".".join(map(repr, path)) for path in paths[:8])
    line = f"`output={paths[0][0]!r}`" if len(paths[0]) == 1 else _own_output(_expression(OutputPicker(path=paths[0])))
    return UnclearStep(f"{STEP} calls {call}, and {reason} its outputs {names}. Choose one, as in {line}.")


def has_positions(call: Call, picker: OutputPicker, output: Tensor) -> UnclearStep:
    """Return the error for an output with spatial or token dimensions and no adapter to read them."""
    index = ", ".join([":", *["0"] * (output.ndim - 1)])
    return UnclearStep(
        f"{STEP} calls {call}, whose output has shape {tuple(output.shape)}, with positions beside its samples. Say "
        "which to follow: pass `forward=Segmentation(index)`, `forward=TokenClassification(index)`, "
        f"`forward=NextToken()`, `forward=Answer(tokenizer)`, or "
        f"{_own_output(f'{_expression(picker)}[{index}]')}."
    )


def output_is_changed(call: Call, loss: Loss, operations: Sequence[str]) -> UnclearStep:
    names = ", ".join(f"`{name}`" for name in dict.fromkeys(operations) if name != "alias")
    return UnclearStep(
        f"{STEP} calls {call}, and changes its output by {names} before `{loss.name}` reads it with shape "
        f"{loss.input_node.shape}. Do the same in {_own_output('...')}, or pass {_own_forward()} the final scores."
    )


def extra_rows(call: Call, picker: OutputPicker, rows: int, samples: int) -> ValueError:
    """Return the error for an output with several rows per sample, as from an ensemble."""
    mean = f"{_expression(picker)}.unflatten(0, ({rows // samples}, -1)).mean(0)"
    return ValueError(
        f"{STEP} calls {call} on {samples} samples, and it returns {rows} rows, as an ensemble of {rows // samples} "
        f"members does. Say how they combine. For one member's rows after another's, pass {_own_output(mean)}."
    )


def batch_of_graphs(call: Call, graphs: int) -> ValueError:
    return ValueError(
        f"{STEP} calls {call} on a batch of {graphs} graphs or sets, whose inputs have a row for each node and not for "
        "each sample. Pass a `layer` after the pooling, where each graph has one row."
    )


def nodes_of_a_graph(call: Call) -> ValueError:
    return ValueError(
        f"{STEP} calls {call} on a graph, and it returns a row for each node. Nodes pass messages to each other, so "
        "none has an explanation of its own. Only a model with a row for each graph can be measured."
    )


def not_repeated(call: Call) -> ValueError:
    """Return the error for a call whose replay gives another output than in the step."""
    return ValueError(
        f"{STEP} calls {call}, and the same call gives another output after the step. The step may swap in other "
        "weights for a moment, or the model may keep state outside its buffers. Swap weights in "
        f"`on_validation_start`, or pass {_own_forward()} what the step computes."
    )


def another_model(call: str, first: str) -> UnclearStep:
    """Return the error for a step that uses another model or output than on an earlier batch."""
    return UnclearStep(
        f"{STEP} runs {call} on this batch, and another call or output of {first} on an earlier one. A callback "
        f"follows one model. Pass {_own_forward()} its output."
    )


def other_inputs(call: Call) -> ValueError:
    """Return the error for a call whose inputs are not the ones that ``unpack`` returns."""
    return ValueError(
        f"{STEP} calls {call} on other tensors of the batch than the inputs that `unpack` returns. Return those, or "
        f"pass {_own_forward()} the output for the others."
    )


def bare_examples(what: str, call: str) -> ValueError:
    """Return the error for concept examples that may or may not need the step's preprocessing."""
    code = call.strip("`").replace("self", "module", 1).removesuffix(".forward")
    return ValueError(
        f"{what} is bare inputs, and the batch is changed before it reaches {call}, so these examples may or may not "
        "need that change. Give them as a dataset or loader of whole batches, with any labels, to send them the same "
        "way. A folder of images is bare inputs too, whatever its `transform`. If bare examples are like the loader's "
        f"inputs, repeat the step's work: pass {_own_forward(f'{code}(preprocess(inputs))')}. If they are finished, "
        "do that work in `unpack`, and only call the model in `forward`."
    )


def examples_miss_the_model(what: str, call: str) -> ValueError:
    return ValueError(f"{what} went into the step, which did not call {call}. Give it the validation batches' form.")
