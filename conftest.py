import gc
import os
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import settings

os.environ["MPLBACKEND"] = "Agg"
gc.set_threshold(100_000)  # with this many libraries loaded, each full collection takes a third of a second
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
    np.random.seed(0)


@pytest.fixture(autouse=True)
def _own_folder_and_environment(tmp_path, monkeypatch):
    """Lightning writes to the working folder and to the environment."""
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        yield
