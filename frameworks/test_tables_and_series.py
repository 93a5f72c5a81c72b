from dataclasses import replace
from types import SimpleNamespace

import lightning as L
import numpy as np
import pandas as pd
import pytorch_lightning as PL
import torch
from torch import nn

from frameworks.reference import QUIET, Study, both, logged, of_class, sparseness


def first_step(result):
    return result.prediction[:, 0]


def series(seed, level=0.0):
    return (np.sin(np.arange(60) / 3) + np.random.default_rng(seed).normal(level, 0.3, 60)).astype(np.float32)


def test_pytorch_tabular(tmp_path):
    from pytorch_tabular import TabularModel
    from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
    from pytorch_tabular.models import CategoryEmbeddingModelConfig

    def frame(seed, shift=0):
        values = np.random.default_rng(seed).normal(shift, 5, (40, 4))
        return pd.DataFrame(values, columns=list("abcd")).assign(kind=list("xy") * 20, y=np.arange(40) % 3)

    tabular = TabularModel(
        data_config=DataConfig(target=["y"], continuous_cols=list("abcd"), categorical_cols=["kind"]),
        model_config=CategoryEmbeddingModelConfig("classification", layers="8-8", activation="Tanh"),
        optimizer_config=OptimizerConfig(),
        trainer_config=TrainerConfig(
            16,
            max_epochs=1,
            accelerator="cpu",
            checkpoints=None,
            early_stopping=None,
            load_best=False,
            progress_bar="none",
        ),
    )
    data = tabular.prepare_dataloader(frame(0), frame(1))
    concept, negatives = data.prepare_inference_dataloader(frame(2, 3)), data.prepare_inference_dataloader(frame(3))
    study = Study("_backbone.linear_layers.0", 8, concept, negatives, {"targets": [1]})
    model = tabular.prepare_model(data)
    trainer = tabular.train(model, data, callbacks=both(study, features=["continuous"]))

    def joined(loader):
        return {key: torch.cat([batch[key] for batch in loader]) for key in ("continuous", "categorical", "target")}

    def score(batch):
        return of_class(model.eval()(dict(batch))["logits"], batch["target"])

    whole = joined(data.val_dataloader())
    assert logged(trainer) == sparseness(lambda x: score({**whole, "continuous": x}), whole["continuous"])
    study.check(
        model, *(lambda x=x: score(x) for x in (joined(concept), joined(negatives), whole)), whole["target"][:, 0] == 1
    )
    tabular.save_model(tmp_path / "saved")


def test_pytorch_concepts(tmp_path):
    from torch_concepts.data import ToyDataset
    from torch_concepts.data.base.datamodule import ConceptDataModule
    from torch_concepts.nn import ConceptBottleneckModel, ConceptLoss

    def data(seed):
        module = ConceptDataModule(ToyDataset("xor", str(tmp_path / str(seed)), seed=seed, n_gen=200), batch_size=8)
        module.setup("fit")
        return module

    toy, concept, negatives = data(0), data(1).val_dataloader(), data(2).val_dataloader()
    model = ConceptBottleneckModel(
        2,
        toy.annotations,
        ["xor"],
        backbone=nn.Sequential(nn.Linear(2, 8), nn.Tanh()),
        latent_size=8,
        lightning=True,
        loss=ConceptLoss(binary=nn.BCEWithLogitsLoss()),
        optim_class=torch.optim.Adam,
        optim_kwargs={"lr": 0.01},
    )
    options = {"output": lambda result: result.logits["xor"]}
    study = Study("_backbone.0", 8, concept, negatives, options)
    trainer = PL.Trainer(max_epochs=1, callbacks=both(study, **options), **QUIET)
    trainer.fit(model, datamodule=toy)

    def score(x):
        return model.eval()(query=["xor"], evidence={"input": x}).logits["xor"].tensor

    x, *examples = (torch.cat([b["inputs"]["x"] for b in x]) for x in (toy.val_dataloader(), concept, negatives))
    assert logged(trainer) == sparseness(score, x)
    study.check(model, *(lambda x=x: score(x) for x in (*examples, x)))


def test_pytorch_forecasting():
    from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

    def frame(seed, level=0.0):
        return pd.DataFrame({"value": series(seed), "price": series(seed + 9, level), "time": range(60), "shop": "a"})

    dataset = TimeSeriesDataSet(
        frame(0),
        "time",
        "value",
        ["shop"],
        max_encoder_length=8,
        max_prediction_length=2,
        time_varying_unknown_reals=["value", "price"],
    )

    def loader(seed, level=0.0):
        return TimeSeriesDataSet.from_dataset(dataset, frame(seed, level)).to_dataloader(train=False, batch_size=20)

    model = TemporalFusionTransformer.from_dataset(
        dataset, hidden_size=8, attention_head_size=1, hidden_continuous_size=4
    )
    options = {"output": lambda result: result.prediction[:, 0, 3]}
    study = Study("pre_output_gate_norm", 16, loader(2, 2), loader(3), options)
    trainer = L.Trainer(max_epochs=1, callbacks=both(study, features=["encoder_cont"], **options), **QUIET)
    trainer.fit(model, dataset.to_dataloader(batch_size=20), loader(1))

    def whole(loader):
        return {key: torch.cat([x[key] for x, _ in loader]) for key in next(iter(loader))[0]}

    def score(x):
        return model.eval()(x).prediction[:, 0, 3]

    x = whole(loader(1))
    assert logged(trainer) == sparseness(lambda past: score({**x, "encoder_cont": past}), x["encoder_cont"])
    study.check(model, *(lambda x=x: score(x) for x in (whole(loader(2, 2)), whole(loader(3)), x)))


def test_darts(tmp_path):
    from darts import TimeSeries
    from darts.models import NBEATSModel
    from darts.utils.data import SequentialTorchTrainingDataset
    from darts.utils.data.torch_datasets.utils import _batch_collate_fn_train as collate

    def dataset(values):
        lengths = {"input_chunk_length": 8, "output_chunk_length": 2}
        return SequentialTorchTrainingDataset(TimeSeries.from_values(values), **lengths)

    study = Study("stacks.0.blocks.0.fc_stack.0", 8, dataset(series(2, 2)), dataset(series(3)), {"output": first_step})
    sizes = {"num_stacks": 1, "num_blocks": 2, "num_layers": 2, "layer_widths": 8, "activation": "Tanh"}
    trainer_options = {"callbacks": both(study, target=0), **QUIET}
    model = NBEATSModel(8, 2, **sizes, n_epochs=1, batch_size=20, pl_trainer_kwargs=trainer_options)
    model.fit(TimeSeries.from_values(series(0)), val_series=TimeSeries.from_values(series(1)))
    study.use_callbacks_of(model.trainer)

    def windows(values):
        return torch.tensor(values).unfold(0, 10, 1)[:, :8, None]

    def score(past):
        inputs = collate(list(map(dataset(series(1)).__getitem__, range(20)))).to_module_input(stage=None)
        return model.model.eval()(replace(inputs, past_target=past)).prediction[:, 0]

    assert logged(model.trainer) == sparseness(score, windows(series(1)))
    study.check(model.model, *(lambda x=x: score(windows(x)) for x in (series(2, 2), series(3), series(1))))
    model.save(str(tmp_path / "model.pt"))


def test_neuralforecast():
    from neuralforecast import NeuralForecast
    from neuralforecast.models import MLP
    from neuralforecast.tsdataset import TimeSeriesDataset, TimeSeriesLoader

    def frame(values):
        return pd.DataFrame({"unique_id": np.arange(60) // 30, "ds": np.arange(60) % 30, "y": values})

    def loader(values):
        return TimeSeriesLoader(TimeSeriesDataset.from_df(frame(values))[0], batch_size=1)

    study = Study("mlp.0", 8, loader(series(2, 2)), loader(series(3)), {"output": lambda forecasts: forecasts[:, 0]})
    options = {"hidden_size": 8, "max_steps": 2, "val_check_steps": 2, "callbacks": both(study, target=0), **QUIET}
    forecaster = NeuralForecast([MLP(2, 8, **options)], freq=1)
    forecaster.fit(frame(series(1)), val_size=10)
    (model,) = forecaster.models
    study.use_callbacks_of(SimpleNamespace(**model.trainer_kwargs))

    def windows(values):
        return torch.tensor(values).view(2, 30)[:, -18:].unfold(1, 10, 1).flatten(0, 1)[:, :8, None]

    def score(past):
        return model.eval()({"insample_y": past, **dict.fromkeys(["futr_exog", "hist_exog", "stat_exog"])})[:, 0]

    assert model.metrics["val/sparseness"].item() == sparseness(score, windows(series(1)))
    study.check(model, *(lambda x=x: score(windows(x)) for x in (series(2, 2), series(3), series(1))))
