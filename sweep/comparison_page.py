"""Runs the manual's comparison of libraries, and checks that the peers' maps are those that they make alone."""

import runpy
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import explainmetrics as em

EXAMPLES = Path(__file__).resolve().parents[1] / "docs/examples"

if __name__ == "__main__":
    sys.path.insert(0, str(EXAMPLES))
    with TemporaryDirectory() as folder, chdir(sys.argv[1] if sys.argv[1:] else folder):
        names = runpy.run_path(str(EXAMPLES / "compare_libraries.py"))
    model, images, result = names["model"].eval(), names["images"], names["result"]
    for name in ("Grad-CAM++", "LRP"):
        maps = torch.as_tensor(names["explainers"][name](model, images.clone().requires_grad_(), result.targets))
        alone = em.functional.sparseness(maps.detach(), reduction="none")
        torch.testing.assert_close(result.scores[name]["Sparseness"], alone, atol=1e-4, rtol=0)
