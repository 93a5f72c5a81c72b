"""Check that the peers agree with us, then time them: `tox -e bench -- [--device cuda] [--runs 1] [GROUP...]`."""

import argparse
import importlib

import torch

from benchmarks.harness import print_ranges, quieten

GROUPS = [
    "headline",
    "maps",
    "explainers",
    "cheap_passes",
    "floors",
    "large",
    "concepts",
    "discovery",
    "callbacks",
    "memory",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=GROUPS, help=f"any of {GROUPS}, or tensorflow_peer")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    print(f"torch {torch.__version__} on {arguments.device}, {torch.get_num_threads()} threads")
    timed = [group for group in arguments.groups if group != "memory"]  # which has no ratios
    for group in [*timed * (arguments.runs - 1), *arguments.groups]:
        module = importlib.import_module(f"benchmarks.{group}")
        quieten()
        module.main(arguments.device)
    print_ranges()
