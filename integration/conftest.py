import os
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def _own_folder_and_environment(tmp_path, monkeypatch):
    """Lightning writes to the working folder and to the environment."""
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        yield
