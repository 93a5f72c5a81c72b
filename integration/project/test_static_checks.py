"""The linter, the type checker and the manual's build."""

import subprocess
import sys

import pytest

from tests.support.processes import ROOT


@pytest.mark.parametrize(
    "command",
    ["ruff check .", "ruff format --check .", "mypy", "sphinx --fail-on-warning --fresh-env --quiet docs build/docs"],
    ids=["lint", "format", "types", "manual"],
)
def test_static(command):
    done = subprocess.run([sys.executable, "-m", *command.split()], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
