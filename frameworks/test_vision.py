import lightning as L
import pytest
import pytorch_lightning as PL
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import explainmetrics as em
from explainmetrics.callbacks import SparsenessCallback
from frameworks.reference import QUIET, Study, both, logged, of_class, sparseness
from tests.support.manual import check_page
from tests.support.subclasses import CALLS, check_call

_generator = torch.Generator().manual_seed(0)
X, CONCEPT, NEGATIVES = torch.rand(3, 12, 3, 32, 32, generator=_generator)
CONCEPT[:, 0] += 0.3
Y, MASKS = torch.arange(12) % 3, (X[:, 0] > 0.5).long()


def pairs(x):
    return DataLoader(TensorDataset(x, Y), 5)


def over_mask(logits):
    return (logits[:, 1] * MASKS).sum((1, 2)) / MASKS.sum((1, 2))


def small_cnn():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1))


@pytest.mark.parametrize("segments", [False, True])
def test_torchgeo(segments):
    from torchgeo.datamodules import NonGeoDataModule
    from torchgeo.trainers import ClassificationTask, SemanticSegmentationTask

    class Scenes(Dataset):
        def __init__(self, images=X, split=None):
            self.images = images * 255

        def __len__(self):
            return len(self.images)

        def __getitem__(self, index):
            return {"image": self.images[index], **({"mask": MASKS[index]} if segments else {"label": Y[index]})}

    if segments:
        task = SemanticSegmentationTask("fcn", num_classes=2, num_filters=8)
        options = {"forward": em.Segmentation(1, "labelled")}
        study = Study("model.backbone.4", 8, Scenes(CONCEPT), Scenes(NEGATIVES), {"pool": "mean", **options})
        score, rows = lambda x: over_mask(task(x)), slice(None)
    else:
        task, options = ClassificationTask("resnet18", num_classes=3), {}
        study = Study("model.layer3", 256, Scenes(CONCEPT), Scenes(NEGATIVES), {"targets": [1], "pool": "mean"})
        score, rows = lambda x: of_class(task(x), Y), Y == 1
    trainer = L.Trainer(max_epochs=1, callbacks=both(study, **options), **QUIET)
    trainer.fit(task, datamodule=NonGeoDataModule(Scenes, batch_size=6))
    task.eval()
    assert logged(trainer) == sparseness(score, X)
    study.check(task, *(lambda x=x: score(x) for x in (CONCEPT, NEGATIVES, X)), rows)


@pytest.mark.parametrize("segments", [False, True])
def test_monai(segments):
    from monai import data, losses, transforms
    from monai.networks.nets import DenseNet, UNet

    class Net(L.LightningModule):
        def __init__(self):
            super().__init__()
            if segments:
                self.net, self.loss = (
                    UNet(2, 3, 2, (4, 8), (2,), norm="batch"),
                    losses.DiceLoss(False, True, softmax=True),
                )
            else:
                self.net, self.loss = DenseNet(2, 3, 3, 8, 4, (1, 1)), nn.CrossEntropyLoss()

        def training_step(self, batch):
            assert isinstance(batch["image"], data.MetaTensor)
            return self.loss(self.net(batch["image"]), batch["label"])

        def validation_step(self, batch):
            self.log("val_loss", self.training_step(batch), batch_size=len(batch["image"]))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def loader(images):
        rows = [{"image": x * 255, "label": y} for x, y in zip(images, MASKS[:, None] if segments else Y, strict=True)]
        steps = [transforms.EnsureTyped(["image", "label"]), transforms.ScaleIntensityRanged("image", 0, 255, 0, 1)]
        return data.DataLoader(data.Dataset(rows, transforms.Compose(steps)), batch_size=5)

    model = Net()
    if segments:
        options, score, rows = (
            {"forward": em.Segmentation(1, "labelled")},
            lambda x: over_mask(model.net(x)),
            slice(None),
        )
        study = Study("net.model.0", 4, loader(CONCEPT), loader(NEGATIVES), {"pool": "mean", **options})
    else:
        options, score, rows = {}, lambda x: of_class(model.net(x), Y), Y == 1
        study = Study(
            "net.features.denseblock1", 12, loader(CONCEPT), loader(NEGATIVES), {"targets": [1], "pool": "mean"}
        )
    trainer = L.Trainer(max_epochs=1, callbacks=both(study, **options), **QUIET)
    trainer.fit(model, loader(X), loader(X))
    model.eval()
    assert logged(trainer) == sparseness(score, X)
    study.check(model, *(lambda x=x: score(x) for x in (CONCEPT, NEGATIVES, X)), rows)


@pytest.mark.parametrize("name", CALLS)
def test_monais_meta_tensor_outside_the_callbacks(name):
    from monai.data import MetaTensor

    check_call(name, MetaTensor)


@pytest.mark.parametrize("finetunes", [False, True])
def test_lightly(finetunes):
    from lightly.utils.benchmarking import FinetuneClassifier, LinearClassifier

    def loader(x):
        return DataLoader([(image, label, "a.png") for image, label in zip(x, Y, strict=True)], 5)

    model = (FinetuneClassifier if finetunes else LinearClassifier)(small_cnn(), 5, 0.1, 8, 3, (1,))
    study = Study("model", 8, loader(CONCEPT), loader(NEGATIVES), {"targets": [1]})
    trainer = PL.Trainer(max_epochs=1, callbacks=both(study) if finetunes else study.callbacks, **QUIET)
    trainer.fit(model, loader(X), loader(X))

    def score(x):
        return of_class(model.classification_head(model.model(x).flatten(1)), Y)

    study.check(model, *(lambda x=x: score(x) for x in (CONCEPT, NEGATIVES, X)), Y == 1)
    if finetunes:
        assert logged(trainer) == sparseness(score, X)
    else:
        with pytest.raises(ValueError, match=r"torch\.no_grad"):
            PL.Trainer(callbacks=[SparsenessCallback()], **QUIET).validate(model, loader(X))


def mean_of_members(logits):
    return logits.unflatten(0, (2, -1)).mean(0)


@pytest.mark.parametrize("is_ensemble", [False, True])
def test_torch_uncertainty(is_ensemble):
    from torch_uncertainty import TUTrainer
    from torch_uncertainty.methods import deep_ensembles
    from torch_uncertainty.routines import ClassificationRoutine
    from torch_uncertainty.transforms import RepeatTarget

    members = [nn.Sequential(*small_cnn(), nn.Flatten(), nn.Linear(8, 3)) for _ in range(2)]
    net = deep_ensembles(members) if is_ensemble else members[0]
    routine = ClassificationRoutine(
        net,
        3,
        nn.CrossEntropyLoss(),
        is_ensemble=is_ensemble,
        format_batch_fn=RepeatTarget(2) if is_ensemble else None,
        optim_recipe=torch.optim.Adam(net.parameters()),
    )
    options = {"output": mean_of_members} if is_ensemble else {}
    layer = "model.core_models.0.2" if is_ensemble else "model.2"
    study = Study(layer, 8, CONCEPT, NEGATIVES, {"targets": [1], "pool": "mean", **options})
    trainer = TUTrainer(max_epochs=1, callbacks=both(study, **options), **QUIET)
    trainer.fit(routine, pairs(X), pairs(X))

    def score(x):
        return of_class(mean_of_members(net(x)) if is_ensemble else net(x), Y)

    study.check(routine, *(lambda x=x: score(x) for x in (CONCEPT, NEGATIVES, X)), Y == 1)
    assert logged(trainer) == sparseness(score, X)


def test_anomalib(tmp_path):
    from anomalib.data import Folder
    from anomalib.data.datasets import FolderDataset
    from anomalib.engine import Engine
    from anomalib.models import Fastflow
    from torchvision.transforms.functional import normalize, to_pil_image

    for name, images in {"good": X, "bad": 1 - X / 2, "concept": CONCEPT.clamp(0, 1), "negatives": NEGATIVES}.items():
        (tmp_path / name).mkdir()
        for number, image in enumerate(images):
            to_pil_image(image).save(tmp_path / name / f"{number}.png")

    def loader(name):
        dataset = FolderDataset(name, tmp_path / name)
        return DataLoader(dataset, 5, collate_fn=dataset.collate_fn)

    def prepared(batches):
        return normalize(torch.cat([batch.image for batch in batches]), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])

    model = Fastflow(
        pre_trained=False,
        flow_steps=2,
        evaluator=False,
        visualizer=False,
        pre_processor=Fastflow.configure_pre_processor((32, 32)),
    )
    data = Folder("parts", "good", tmp_path, "bad", num_workers=0, train_batch_size=4, eval_batch_size=4)
    options = {"output": "pred_score"}
    study = Study(
        "model.feature_extractor.layer1", 64, loader("concept"), loader("negatives"), {"pool": "mean", **options}
    )
    quiet = {key: value for key, value in QUIET.items() if key != "enable_checkpointing"}
    engine = Engine(callbacks=both(study, **options), max_epochs=1, **quiet)
    engine.fit(model, datamodule=data)

    def score(x):
        return model.eval().model(x).pred_score

    x, concept, negatives = map(prepared, (data.val_dataloader(), loader("concept"), loader("negatives")))
    assert logged(engine.trainer) == sparseness(score, x)
    study.check(model, *(lambda x=x: score(x) for x in (concept, negatives, x)))


def test_the_manuals_example():
    check_page("docs/how-to/frameworks.md")
