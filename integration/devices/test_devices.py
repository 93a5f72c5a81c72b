"""Runs suite.py, in a process for each device."""

from importlib.util import find_spec

import pytest
import torch

from tests.support.processes import NEEDS_STAND_IN, ROOT, run_forked

PYTEST = find_spec("pytest.__main__").origin


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("strict", marks=NEEDS_STAND_IN),
        pytest.param("strict-mps", marks=[NEEDS_STAND_IN, pytest.mark.variant]),
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")),
    ],
)
def test_on_a_device(device, monkeypatch):
    monkeypatch.setenv("TEST_DEVICE", device)
    output = run_forked(PYTEST, "-q", "-p", "no:cacheprovider", ROOT / "integration/devices/suite.py")
    assert " passed" in output
