"""Check that the peers agree with us, then time them in turns: `tox -e bench -- [--device cuda] [GROUP...]`."""

import argparse
import importlib

import torch

from integration.benchmarks.harness import quieten

GROUPS = ["maps", "concepts", "callbacks", "memory"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=GROUPS, help=f"any of {GROUPS}, or tensorflow_peer")
    parser.add_argument("--device", type=torch.device, default="cpu")
    arguments = parser.parse_args()
    print(f"torch {torch.__version__} on {arguments.device}, {torch.get_num_threads()} threads")
    for group in arguments.groups:
        module = importlib.import_module(f"integration.benchmarks.{group}")
        quieten()
        module.main(arguments.device)
