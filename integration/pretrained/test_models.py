"""Real models: a pretrained ResNet-18, a pretrained DistilBERT, and a regression on tabular data."""

import os
from itertools import product

import pytest
import skimage.data
import torch
from captum.attr import InputXGradient, IntegratedGradients, LayerGradientXActivation, LayerIntegratedGradients
from sklearn.datasets import load_diabetes
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from explainmetrics import Concept, NextToken, Tokenized, run_tcav
from explainmetrics.callbacks import SparsenessCallback, TCAVCallback
from tests.support.trainers import Wrapped, close, gini, validate

DECODER = os.environ.get("DECODER", "distilbert/distilgpt2")


def crops(photograph, count, size):
    """Random crops, normalised as for ImageNet."""
    image = torch.tensor(photograph).float() / 255
    image = (image.expand(3, -1, -1) if image.ndim == 2 else image.permute(2, 0, 1)) * 4.4 - 2
    corners = (torch.rand(count, 2) * (torch.tensor(image.shape[1:]) - size)).long()
    return nn.functional.interpolate(torch.stack([image[:, y : y + size, x : x + size] for y, x in corners]), 112)


def test_resnet():
    net = AutoModelForImageClassification.from_pretrained("microsoft/resnet-18")
    others = [skimage.data.astronaut(), skimage.data.coffee(), skimage.data.rocket(), skimage.data.camera()]
    negatives = torch.cat([crops(photograph, 6, 150) for photograph in others])
    concepts = {"fur": crops(skimage.data.chelsea(), 24, 120), "brick": crops(skimage.data.brick(), 24, 150)}
    cats, tabby, layer = crops(skimage.data.chelsea(), 8, 280), 281, "resnet.encoder.stages.3"
    labels, options = torch.full((8,), tabby), {"targets": {"tabby": tabby}, "pool": "mean"}
    fur, brick = run_tcav(net, layer, concepts, negatives, (cats, labels), **options).rows
    assert (fur.score, fur.significant, fur.accuracy > 0.9) == (1, True, True)
    assert fur.effect > brick.effect + 2

    data = DataLoader([{"pixel_values": x, "labels": tabby} for x in cats], batch_size=3)
    ours = [SparsenessCallback(InputXGradient), SparsenessCallback("input_x_gradient", name="own")]
    found = validate([*ours, TCAVCallback(f"net.{layer}", concepts, negatives, **options)], Wrapped(net), data)
    maps = InputXGradient(lambda x: net(x).logits).attribute(cats.requires_grad_(), target=tabby).abs().mean(1)
    assert found["val/sparseness"] == close(gini(maps), 1e-4) == found["val/own"]
    assert found[f"val/tcav_p/net.{layer}/tabby/fur"] == close(fur.p_adjusted)


def test_a_random_head_finds_stripes_significant_but_not_specific():
    net = AutoModelForImageClassification.from_pretrained("microsoft/resnet-18")
    net.classifier[1] = nn.Linear(512, 300)
    photographs = [skimage.data.astronaut(), skimage.data.coffee(), skimage.data.rocket(), skimage.data.chelsea()]
    negatives, data = (torch.cat([crops(x, count, 150) for x in photographs]) for count in (10, 1))
    angles, frequencies = torch.rand(2, 40, 1, 1, 1) * torch.tensor([3.14, 0.4]).view(2, 1, 1, 1, 1)
    waves = (frequencies + 0.2) * (angles.cos() * torch.arange(112) + angles.sin() * torch.arange(112)[:, None])
    stripes = waves.sin().sign() * torch.randn(40, 3, 1, 1) + 0.3 * torch.randn(40, 3, 1, 1)
    labelled = data.repeat(75, 1, 1, 1)[..., ::4, ::4], torch.arange(300)  # behind a linear head, any input will do
    options = {"targets": range(300), "pool": "mean", "num_runs": 1}
    rows = run_tcav(net, "resnet.encoder.stages.3", {"stripes": stripes}, negatives, labelled, **options).rows
    significant, specific = (sum(getattr(row, name) for row in rows) / 300 for name in ("significant", "specific"))
    print(f"\nStripes under a random head: {significant:.0%} of classes significant, {specific:.1%} specific")
    assert significant > 0.25
    assert 0 < specific <= 0.08


@pytest.mark.parametrize("pool", ["mean", "first"])
def test_distilbert(pool):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    net, tokenizer = AutoModelForSequenceClassification.from_pretrained(name), AutoTokenizer.from_pretrained(name)

    def encode(texts):
        return tokenizer(texts, padding=True, return_tensors="pt")

    def sentences(words):
        subjects = ["The film", "Her second novel", "The food at that place", "It"]
        return encode([f"{subject} was {word}." for subject, word in product(subjects, words)])

    concepts = {
        "praise": sentences(["wonderful", "a real delight", "superb", "moving and clever"]),
        "scorn": sentences(["dreadful", "a waste of time", "dull", "clumsy and cheap"]),
    }
    neutral = sentences(["on Tuesday", "in French", "there", "mentioned in the list"])
    texts = ["I loved it.", "Not a minute of this was worth watching.", "A fine cast, well used.", "Awful."]
    labels = torch.tensor([1, 0, 1, 0])
    data = DataLoader([{**encode(texts[i : i + 2]), "labels": labels[i : i + 2]} for i in (0, 2)], batch_size=None)
    # The first token carries the whole verdict only in the last block.
    block = "distilbert.transformer.layer." + ("5" if pool == "first" else "4")
    layers, targets = [block, "distilbert.transformer.layer.5.attention"], {"bad": 0, "good": 1}
    report = run_tcav(net, layers, concepts, neutral, data, targets=targets, pool=pool)  # attention returns a tuple
    for row in report.rows:
        agrees = (row.target == "good") == (row.concept == "praise")
        assert (row.effect > 0, row.significant) == (agrees, True), report
    as_tuple = {"forward": lambda net, inputs: net(**inputs, return_dict=False)}
    assert run_tcav(net, layers, concepts, neutral, data, targets=targets, pool=pool, **as_tuple) == report

    # Each sentence alone has no padding, and the padded batches must score the same.
    ours, kind = ("input_x_gradient", LayerGradientXActivation) if pool == "mean" else (LayerIntegratedGradients,) * 2
    steps = {} if pool == "mean" else {"n_steps": 4}
    captum = kind(lambda ids: net(ids).logits, net.distilbert.embeddings)
    maps = [
        captum.attribute(encode([t])["input_ids"], target=y, **steps)[0] for t, y in zip(texts, labels, strict=True)
    ]
    callback = SparsenessCallback(ours, layer="net.distilbert.embeddings", attribute_kwargs=steps)
    assert validate([callback], Wrapped(net), data) == close(
        {"val/sparseness": gini(x.abs().mean(1) for x in maps)}, 1e-4
    )


def test_tabular_regression():
    table = load_diabetes()
    x, y = (torch.tensor((a - a.mean(0)) / a.std(0)).float() for a in (table.data, table.target))
    net = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 1))
    optimiser = torch.optim.Adam(net.parameters(), lr=0.01)
    for _ in range(60):
        optimiser.zero_grad()
        nn.functional.mse_loss(net(x[:200])[:, 0], y[:200]).backward()
        optimiser.step()
    # In this data, the disease advances with body mass index and recedes with HDL (column "s3").
    pool, negatives, data = x[200:340], x[340:], DataLoader(TensorDataset(x[:60], y[:60]), batch_size=16)
    concepts = {name: pool[pool[:, table.feature_names.index(name)] > 0.8] for name in ("bmi", "s3")}
    bmi, hdl = run_tcav(net, "1", concepts, negatives, data, solver="logistic").rows
    assert (bmi.score > 0.9, bmi.significant, hdl.score < 0.1, hdl.significant, bmi.num_samples) == (True,) * 4 + (60,)

    ours = [SparsenessCallback(IntegratedGradients), TCAVCallback("net.1", concepts, negatives, solver="logistic")]
    found = validate(ours, Wrapped(net), data)
    assert found["val/sparseness"] == close(gini(IntegratedGradients(net).attribute(x[:60])))
    assert found["val/tcav/net.1/output/bmi"] == close(bmi.score)


def test_static_is_specific_for_few_classes_and_fur_for_the_cats():
    net = AutoModelForImageClassification.from_pretrained("microsoft/resnet-18")
    others = [skimage.data.astronaut(), skimage.data.coffee(), skimage.data.rocket(), skimage.data.camera()]
    negatives = torch.cat([crops(photograph, 10, 150) for photograph in others])
    concepts = {"static": torch.randn(40, 3, 112, 112), "fur": crops(skimage.data.chelsea(), 40, 150)}
    labelled = negatives[:4].repeat(250, 1, 1, 1)[..., ::4, ::4], torch.arange(1000)
    options = {"targets": range(1000), "pool": "mean", "num_runs": 1}
    rows = run_tcav(net, "resnet.encoder.stages.3", concepts, negatives, labelled, **options).rows
    static, fur = ([row.target for row in rows if row.concept == name and row.specific] for name in concepts)
    print(f"\nSpecific: static for {len(static)} classes, and fur for {len(fur)}")
    assert len(static) <= 100
    assert set(fur) >= {281, 282, 283, 284, 285}


def test_a_decoders_first_token_does_not_drown_the_mean():
    net, tokenizer = (kind.from_pretrained(DECODER) for kind in (AutoModelForCausalLM, AutoTokenizer))
    net, tokenizer.pad_token = net.float(), tokenizer.eos_token
    layer = "transformer.h.3" if hasattr(net, "transformer") else "model.layers.15"

    def sentences(words):
        subjects = ["You are", "He is", "My neighbour is", "That man was", "She seems", "They said I was"]
        return [f"{subject} {word}" for subject, word in product(subjects, words)]

    def words(count):
        """These differ from each other by nothing but their length."""
        nouns = ["table", "river", "window", "paper", "road", "garden", "letter", "market", "stone", "train", "door"]
        return [" ".join(nouns[x] for x in torch.randint(len(nouns), (count,))) for _ in range(24)]

    concepts = {
        "praise": sentences(["wonderful", "brilliant", "so kind", "a genius"]),
        "insult": sentences(["stupid", "pathetic", "an idiot", "so ugly"]),
        "short": Concept(words(4), negatives=words(8)),
    }
    neutral = sentences(["here", "in the next room", "at home today", "on the way to work"])
    target = tokenizer.encode(" thank")[0]
    for sinks in ([], "auto"):
        options = {"targets": [target], "pool": "mean", "forward": NextToken(Tokenized(tokenizer)), "sinks": sinks}
        report = run_tcav(net, layer, concepts, neutral, neutral[:8], **options)
        praise, insult, _ = report.cavs[layer].vectors
        print(f"\nsinks={sinks}: cosine {praise @ insult:.4f}; p {[f'{row.p_value:.2g}' for row in report.rows]}")
        assert praise @ insult < 0.9 if sinks else praise @ insult > 0.99
    assert report.cavs[layer].sinks == (0,)
