import inspect
from functools import partial
from typing import get_args, get_type_hints

import numpy as np
import pandas as pd
import pytest
import torch
from captum.attr import IntegratedGradients

import explainmetrics as em
from explainmetrics import callbacks, functional
from explainmetrics.metrics.kwargs import MetricKwargs

PUBLIC = {name: getattr(module, name) for module in (em, functional, callbacks) for name in module.__all__}
FUNCTIONS = {name: x.__init__ if inspect.isclass(x) else x for name, x in PUBLIC.items()}
OURS = {name: x for name, x in FUNCTIONS.items() if getattr(x, "__module__", "").startswith("explainmetrics")}
WITH_KWARGS = sorted(name for name, x in OURS.items() if inspect.unwrap(x).__code__.co_flags & inspect.CO_VARKEYWORDS)
WITH_KWARGS.remove("Evaluation")  # its keywords are a run's records, and no options
MODEL, ROWS = torch.nn.Linear(3, 2), torch.ones(2, 3)


@pytest.mark.parametrize("name", WITH_KWARGS)
def test_a_type_checker_sees_the_options_that_a_call_takes(name):
    *declared, rest = inspect.signature(inspect.unwrap(OURS[name])).parameters.values()
    (kwargs,) = get_args(rest.annotation)
    shown = inspect.signature(OURS[name]).parameters.values()
    passed_on = {x.name: x.annotation for x in shown if x.kind is x.KEYWORD_ONLY and x not in declared}
    if any(x.kind is x.VAR_KEYWORD for x in shown):
        passed_on |= get_type_hints(MetricKwargs)
    assert get_type_hints(kwargs) == passed_on


def test_the_runtime_signature_shows_them_too():
    def options(item):
        return inspect.signature(item).parameters

    assert options(em.Deletion).keys() >= {"steps", "baseline", "segments", "task", "seed", "reduction"}
    assert options(em.Infidelity)["activation"].default is None
    assert options(functional.max_sensitivity).keys() >= {"radius", "layer", "task", "batch_size"}
    assert options(callbacks.SparsenessCallback).keys() >= {"target", "task", "layer", "every_n_epochs"}
    of_study, of_callback = options(em.run_tcav), options(callbacks.TCAVCallback)
    assert of_study.keys() - of_callback.keys() == {"model", "data", "process_group", "progress"}
    with pytest.raises(TypeError, match="positional"):
        em.PointingGame(15)


def test_help_shows_long_types_by_name():
    assert max(len(str(x)) for f in OURS.values() for x in inspect.signature(f).parameters.values()) < 200
    assert "data: Data, metrics: Metrics" in str(inspect.signature(em.evaluate))


@pytest.mark.parametrize(
    ("call", "known"),
    [
        (em.Sparseness, "reduction"),
        (em.Deletion, "steps"),
        (partial(em.TCAVScore, None, None), "sync_on_compute"),
        (partial(functional.deletion, MODEL, ROWS, ROWS), "baseline"),
        (partial(functional.sparseness, ROWS), ""),
        (partial(em.evaluate, MODEL, ROWS, em.Sparseness()), ""),
        (partial(callbacks.TCAVCallback, "0"), "num_runs"),
        (callbacks.SparsenessCallback, "every_n_epochs"),
        (lambda **x: em.explain(MODEL, ROWS, "lime", attribute_kwargs=x), "n_samples"),
        (lambda **x: em.explain(MODEL, ROWS, attribute_kwargs=x), "Captum"),
    ],
)
def test_a_misspelt_option_is_a_type_error(call, known):
    with pytest.raises(TypeError, match=f"keyword.*'runs'.*{known}"):
        call(runs=3)


def head(index):
    return lambda model, x: model(x)[index]


def sensitivity(explainer="integrated_gradients", **keywords):
    return em.MaxSensitivity(MODEL, explainer, attribute_kwargs=keywords)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (em.Deletion(forward=head(0)), em.Deletion(forward=head(0))),
        (em.Deletion(steps=[0, 0.5, 1]), em.Deletion(steps=(0.0, 0.5, 1.0))),
        (em.Deletion(steps=4, baseline=torch.nan), em.Deletion(steps=np.int64(4), baseline=float("nan"))),
        (em.Deletion(baseline=pd.Series({"a": 1, "b": 2})), em.Deletion(baseline=pd.Series({"b": 2.0, "a": 1.0}))),
        (sensitivity(baselines=torch.ones(1, 3)), sensitivity(baselines=np.ones((1, 3)))),
        (sensitivity(partial(IntegratedGradients, n_steps=3)), sensitivity(partial(IntegratedGradients, n_steps=3))),
    ],
)
def test_equal_settings_merge(ours, theirs):
    theirs.record(torch.tensor([0.25]))
    ours.merge_state(theirs)
    assert ours.compute() == 0.25


@pytest.mark.parametrize(
    ("ours", "theirs", "name"),
    [
        (em.Deletion(forward=head(0)), em.Deletion(forward=head(1)), "forward"),
        (em.Deletion(), em.Deletion(reduction="none"), "reduction"),
        (sensitivity(n_steps=3), sensitivity(n_steps=4), "attribute_kwargs"),
        (sensitivity(), sensitivity(baselines=torch.ones(1, 3)), "attribute_kwargs"),
        (
            em.Deletion(baseline=pd.Series({"a": 1, "b": 2})),
            em.Deletion(baseline=pd.Series({"b": 1, "a": 2})),
            "baseline",
        ),
    ],
)
def test_other_settings_do_not(ours, theirs, name):
    with pytest.raises(ValueError, match=f"differ in `{name}`"):
        ours.merge_state(theirs)
