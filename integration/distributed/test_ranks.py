"""Real processes, which run the scenarios in scenarios.py."""

from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.support.processes import NEEDS_STAND_IN, free_port, run_forked, run_python, torchrun

SCRIPT = Path(__file__).with_name("scenarios.py")
PLAIN, GUEST = SCRIPT.with_name("plain_scenarios.py"), SCRIPT.with_name("guest_scenarios.py")
CORE = ["exact", "padding", "iterable", "concepts_are_shared_out"]
ANY_RANKS = [
    "augmented_examples",
    "foreign_sampler",
    "idle_rank_in_fit",
    "process_groups",
    "one_task",
    "shards_in_a_row",
    "one_subset",
    "a_failure_on_one_rank",
    "nobody_sharded_it",
    "followed_steps",
    "batches_of_none",
]
FSDP2 = ["fsdp2"] if hasattr(torch.cpu.Stream, "record_event") else []  # older torch has it on GPUs alone


def assert_ran(scenarios, ranks):
    assert all(Path(f"{scenario}.{rank}").exists() for scenario in scenarios for rank in range(ranks))


@pytest.mark.parametrize("ranks", [1, 2, pytest.param(3, marks=pytest.mark.variant)])
def test_ddp(ranks):
    everything = [*CORE, "metrics", "training", "self_log", *["plain_loops"] * (ranks == 2), *ANY_RANKS, *FSDP2]
    scenarios = everything if ranks > 1 else ["exact"]
    run_forked(SCRIPT, "ddp", ranks, 1, "cpu", *scenarios, ranks=ranks)
    assert_ran(scenarios, ranks)


@pytest.mark.parametrize(("ranks", "more"), [(2, ["failures", "hugging_face_trainer"]), (3, [])])
def test_without_lightning(ranks, more):
    scenarios = ["accelerates_loaders", "data_that_nobody_sharded", "sharded_examples", "discovery", "resuming", *more]
    scenarios += ["losses_and_edits"]
    scenarios += ["fully_sharded", *(["hugging_face_fsdp=1", "hugging_face_fsdp=2"] if more else [])] * len(FSDP2)
    run_forked(PLAIN, *scenarios, ranks=ranks)
    assert_ran(scenarios, ranks)


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed: tox -e deepspeed")
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed_under_accelerate(stage, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    scenarios = [f"deepspeed={stage}", f"hugging_face_deepspeed={stage}"]
    run_python([*torchrun(2, free_port()), PLAIN, *scenarios])
    assert_ran(scenarios, 2)


def test_failures_on_one_rank_and_lightnings_fsdp():
    scenarios = ["failures", *["fsdp", "fsdp_without_lightning"] * len(FSDP2)]
    run_forked(GUEST, *scenarios, ranks=2)
    assert_ran(scenarios, 2)


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed: tox -e deepspeed")
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed_under_lightning(stage, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    run_python([*torchrun(2, free_port()), GUEST, f"deepspeed={stage}"])
    assert_ran([f"deepspeed={stage}"], 2)


def test_ddp_spawn():
    run_python([SCRIPT, "ddp_spawn", 2, 1, "cpu", "exact"])
    assert_ran(["exact"], 2)


def test_two_nodes():
    """These are also the tests on four ranks, and under torchrun. The manual's example uses Lightning's launcher."""
    port = free_port()
    run_python(*([*torchrun(2, port, 2, node), SCRIPT, "ddp", 2, 2, "cpu", *CORE] for node in (0, 1)))
    assert_ran(CORE, 4)


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("strict", marks=NEEDS_STAND_IN),
        pytest.param("cuda", marks=pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")),
    ],
)
def test_two_ranks_under_nccls_rules(device):
    scenarios = [
        *CORE,
        "metrics",
        "self_log",
        "left_on_the_cpu",
        "process_groups",
        "objects_leave_from_the_models_device",
    ]
    run_forked(SCRIPT, "ddp", 2, 1, device, *scenarios, ranks=2)
    assert_ran(scenarios, 2)


def test_a_rank_with_empty_loaders_fails_at_once():
    with pytest.raises(AssertionError, match="rank 1 has only empty loaders") as caught:
        run_forked(SCRIPT, "ddp", 2, 1, "cpu", "empty_loader", ranks=2)
    assert "'timeout'" not in str(caught.value)
