"""Real processes, which run the scenarios in ranks.py."""

from pathlib import Path

import pytest
import torch

from integration.processes import ROOT, free_port, run_python, torchrun

SCRIPT = ROOT / "integration" / "ranks.py"
CORE = ["exact", "padding", "iterable", "concepts_are_shared_out"]
FSDP2 = ["fsdp2"] if hasattr(torch.cpu.Stream, "record_event") else []  # older torch has it on GPUs alone


def assert_ran(scenarios, ranks):
    assert all(Path(f"{scenario}.{rank}").exists() for scenario in scenarios for rank in range(ranks))


@pytest.mark.parametrize(
    ("ranks", "scenarios"),
    [(1, ["exact"]), (2, [*CORE, "metrics", "training", "self_log", "plain_loops", *FSDP2]), (4, CORE)],
)
def test_ddp(ranks, scenarios):
    run_python([SCRIPT, "ddp", ranks, 1, "cpu", *scenarios])
    assert_ran(scenarios, ranks)


def test_torchrun():
    scenarios = [*CORE, "metrics", "training", "self_log", *FSDP2]
    run_python([*torchrun(3, free_port()), SCRIPT, "ddp", 3, 1, "cpu", *scenarios])
    assert_ran(scenarios, 3)


def test_ddp_spawn():
    run_python([SCRIPT, "ddp_spawn", 2, 1, "cpu", "exact"])
    assert_ran(["exact"], 2)


def test_two_nodes():
    port = free_port()
    run_python(*([*torchrun(2, port, 2, node), SCRIPT, "ddp", 2, 2, "cpu", *CORE] for node in (0, 1)))
    assert_ran(CORE, 4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_nccl():
    ranks = torch.cuda.device_count()
    scenarios = ["exact", "self_log", *(["padding", "iterable", "concepts_are_shared_out"] if 1 < ranks < 5 else [])]
    run_python([SCRIPT, "ddp", ranks, 1, "cuda", *(scenarios if 12 % ranks == 0 else scenarios[:1])])
    assert_ran(scenarios[:1], ranks)
