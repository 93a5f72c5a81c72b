"""Run by `tox -e wheel,sdist,git`, where nothing but the package and its requirements is installed."""

import re
from pathlib import Path

import torch

import explainmetrics

if __name__ == "__main__":
    installed = Path(explainmetrics.__file__).parent
    assert installed.parent.name == "site-packages"
    assert (installed / "py.typed").exists()

    readme, names = Path(__file__).parents[1] / "README.md", {}
    exec(re.search(r"```python\n(.*?)```", readme.read_text(encoding="utf-8"), re.S)[1], names)
    assert {"val/sparseness", "val/tcav/layer/0/bright"} < names["trainer"].callback_metrics.keys()

    message = ""
    try:
        explainmetrics.Sparseness().plot(torch.tensor(0.5))
    except ModuleNotFoundError as error:
        message = str(error)
    assert "pip install matplotlib" in message
