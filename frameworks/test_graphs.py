import lightning as L
import numpy as np
import pytest
import torch
from torch import nn

from explainmetrics.callbacks import SparsenessCallback
from frameworks.reference import QUIET, Study, at_layer, both, close, logged, of_class
from tests.support.reference import gini_sorted


def check_sparseness(trainer, layer, score, model, loader):
    """It is measured at the pooled layer, and refused at the nodes."""
    assert logged(trainer) == close(np.mean([gini_sorted(row.numpy()) for row in at_layer(layer, score)[1]]))
    with pytest.raises(ValueError, match=r"batch of \d+ graphs"):
        L.Trainer(callbacks=[SparsenessCallback()], **QUIET).validate(model, loader)


@pytest.mark.parametrize("takes_object", [False, True])
def test_pyg(takes_object):
    from torch_geometric.data import Batch, Data
    from torch_geometric.data.lightning import LightningDataset
    from torch_geometric.loader import DataLoader
    from torch_geometric.nn import GIN, MeanAggregation

    class Net(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.gnn, self.pool = GIN(4, 8, 2), MeanAggregation()
            self.head = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))

        def forward(self, x, edge_index=None, batch=None):
            if takes_object:
                x, edge_index, batch = x.x, x.edge_index, x.batch
            return self.head(self.pool(self.gnn(x, edge_index), batch))

        def logits(self, data):
            return self(data) if takes_object else self(data.x, data.edge_index, data.batch)

        def training_step(self, data):
            return nn.functional.cross_entropy(self.logits(data), data.y)

        def validation_step(self, data):
            self.log("val_loss", self.training_step(data), batch_size=data.num_graphs)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def graphs(shift):
        sizes = torch.randint(3, 8, (14,)).tolist()
        return [Data(torch.randn(n, 4) + shift, torch.randint(n, (2, 9)), y=torch.tensor([n % 3])) for n in sizes]

    model, (data, concept, negatives) = Net(), map(graphs, (0, 1, 0))
    study = Study("pool", 8, DataLoader(concept, 5), DataLoader(negatives, 5), {"targets": [1]})
    trainer = L.Trainer(max_epochs=1, callbacks=both(study, layer="pool"), **QUIET)
    trainer.fit(model, datamodule=LightningDataset(data, data, batch_size=5))

    def score(graphs):
        batch = Batch.from_data_list(graphs)
        return of_class(model.logits(batch), batch.y)

    study.check(model, *(lambda x=x: score(x) for x in (concept, negatives, data)), Batch.from_data_list(data).y == 1)
    check_sparseness(trainer, model.pool, lambda: score(data), model, DataLoader(data, 5))


@pytest.mark.parametrize("classifies", [False, True])
def test_chemprop(classifies):
    from chemprop import data, models
    from chemprop import nn as parts

    def loader(ending, batch_size=5):
        points = [data.MoleculeDatapoint.from_smi("C" * n + ending, np.array([n % 2.0])) for n in range(1, 13)]
        return data.build_dataloader(data.MoleculeDataset(points), batch_size, shuffle=False)

    if classifies:
        predictor = parts.BinaryClassificationFFN(input_dim=8, hidden_dim=8, activation="tanh")
    else:
        unscale = parts.UnscaleTransform([3.0], [2.0])
        predictor = parts.RegressionFFN(input_dim=8, hidden_dim=8, activation="tanh", output_transform=unscale)
    model = models.MPNN(parts.BondMessagePassing(d_h=8), parts.MeanAggregation(), predictor)
    study = Study("agg", 8, loader("O"), loader("C"), {"targets": [1]} if classifies else {})
    trainer = L.Trainer(max_epochs=1, callbacks=both(study, layer="agg"), **QUIET)
    trainer.fit(model, loader("N"), loader("N"))

    def score(ending):
        model.on_validation_model_eval()
        return model(next(iter(loader(ending, 12))).bmg)

    rows = torch.arange(1, 13) % 2 == 1 if classifies else slice(None)
    study.check(model, *(lambda x=x: score(x) for x in "OCN"), rows)
    check_sparseness(trainer, model.agg, lambda: score("N"), model, loader("N"))
