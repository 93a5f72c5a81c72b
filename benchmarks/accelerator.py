"""Run the device tests and the benchmarks on a GPU, without a download, and print the manual's tables.

tox -e gpu                       # or: python -m benchmarks.accelerator
tox -e gpu -- --device strict    # on the stand-in accelerator, or with `cpu` the benchmarks alone
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.harness import print_ranges, quieten

ROOT = Path(__file__).parents[1]


def device_tests(name):
    """For each set of tests, pytest's last line, and whether all passed."""
    tests = {"one device": ["integration/devices/suite.py"]} if name != "cpu" else {}
    if name == "strict" or (name == "cuda" and torch.cuda.device_count() > 1):
        tests["two ranks"] = ["integration/distributed/test_ranks.py", "-k", f"nccls_rules and {name}"]
    for what, arguments in tests.items():
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
        done = subprocess.run(
            command, cwd=ROOT, env={**os.environ, "TEST_DEVICE": name}, capture_output=True, text=True
        )
        if done.returncode:
            print(done.stdout, done.stderr)
        yield what, done.stdout.strip().splitlines()[-1], not done.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "strict", "cpu"], default="cuda")
    name = parser.parse_args().device
    if name == "cuda" and not torch.cuda.is_available():
        parser.error("this torch sees no GPU. Install a CUDA build, or pass `--device strict` for the stand-in.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    tested = list(device_tests(name))
    if name == "strict":
        import integration.devices.stand_in.device  # noqa: F401
    from benchmarks import callbacks, cheap_passes, explainers

    device = torch.device(name, None if name == "cpu" else 0)
    for group in (cheap_passes.main, explainers.model_metrics, explainers.imputation, callbacks.main):
        quieten()
        group(device)
    hardware = {"strict": "the stand-in, whose times mean nothing", "cpu": "a CPU"}.get(name)
    print(f"\nOn {hardware or torch.cuda.get_device_name()}, with torch {torch.__version__}:\n")
    print("| Device tests | Result |\n|---|---|", *(f"| {what} | {line} |" for what, line, _ in tested), sep="\n")
    print_ranges()
    return int(not all(passed for *_, passed in tested))


if __name__ == "__main__":
    sys.exit(main())
