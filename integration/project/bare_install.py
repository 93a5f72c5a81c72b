"""Run by `tox -e wheel,sdist,git`, where nothing but the package and its requirements is installed."""

from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.demos.boring_classes import BoringModel

import explainmetrics
from explainmetrics.callbacks import SparsenessCallback, TCAVCallback

if __name__ == "__main__":
    installed = Path(explainmetrics.__file__).parent
    assert installed.parent.name == "site-packages"
    assert (installed / "py.typed").exists()

    concepts, negatives = {"bright": torch.randn(50, 32) + 1}, torch.randn(50, 32)
    callbacks = [SparsenessCallback(target="prediction"), TCAVCallback("layer", concepts, negatives, targets=[0, 1])]
    trainer, model = L.Trainer(max_epochs=1, devices=1, callbacks=callbacks), BoringModel()
    trainer.fit(model)
    assert {"val/sparseness", "val/tcav/layer/0/bright"} < trainer.callback_metrics.keys()
    result = explainmetrics.evaluate(
        model, negatives, explainmetrics.RelevanceGain(), "input_x_gradient", target=0, task="regression"
    )
    assert result.rows[0].beats_random
    assert "Examples of input_x_gradient" in result.to_html()

    for package, call in {
        "matplotlib": result.plot,
        "captum": lambda: SparsenessCallback("integrated_gradients"),
    }.items():
        message = ""
        try:
            call()
        except ModuleNotFoundError as error:
            message = str(error)
        assert f"pip install {package}" in message
