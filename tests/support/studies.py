"""A small study, and a comparison of reports."""

from dataclasses import astuple

import numpy as np
import torch
from torch import nn

from explainmetrics import run_tcav

with torch.random.fork_rng([]):
    torch.manual_seed(2)
    NET = nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, 3))
    CONCEPTS = {"up": torch.randn(15, 6) + 1, "wide": torch.randn(20, 6) * 2}
    NEGATIVES, X, Y = torch.randn(25, 6), torch.randn(50, 6) * 3, torch.arange(50) % 3


def study(model=NET, layer="0", concepts=CONCEPTS, negatives=NEGATIVES, data=(X, Y), **options):
    return run_tcav(model, layer, concepts, negatives, data, **{"targets": [0, 2], "progress": False, **options})


def assert_same(report, expected):
    for found, row in zip(report.rows, expected.rows, strict=True):
        assert astuple(found)[:3] == astuple(row)[:3]
        np.testing.assert_allclose(astuple(found)[3:], astuple(row)[3:], rtol=1e-4, atol=1e-6)
