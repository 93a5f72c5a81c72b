"""Discovery finds planted shortcuts in pretrained models. `-s` prints the figures."""

import random

import pytest
import torch
from photographs import crops
from sklearn.linear_model import LogisticRegression
from stamped import on_the_logo, stamp, trained_model, training_data
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForImageClassification, AutoModelForSequenceClassification, AutoTokenizer

import explainmetrics as em
from explainmetrics.callbacks import TCAVCallback
from tests.support.trainers import Wrapped, validate


def fit_head(head, features, labels):
    fitted = LogisticRegression(max_iter=2000).fit(features, labels)
    head.weight.data, head.bias.data = (torch.tensor(x).float() for x in (fitted.coef_, fitted.intercept_))


def test_a_logo_on_resnet():
    fresh, boxes = stamp(crops(60, seed=1), seed=1)
    hits, importance = {}, {}
    for shortcut in (False, True):
        data = training_data(shortcut)
        model = trained_model(*data)
        found = em.discover_concepts(model, "resnet.encoder.stages.2", data, target=1, progress=False)
        hits[shortcut], importance[shortcut] = on_the_logo(found.maps(fresh), boxes), found.importance
    unrelated = importance[False][hits[False].argmax()]
    print(f"\nOn the logo: {hits[True][0]:.0%}; importance {importance[True][0]:.2f}, and {unrelated:.2f} if unrelated")
    assert min(hits[True][0], hits[False].max()) >= 0.9
    assert importance[True][0] > 5 * abs(unrelated)
    assert found.stable[0]
    callback = TCAVCallback("net.resnet.encoder.stages.2", cavs=found.cavs, pool="mean", targets=[1])
    logged = validate([callback], Wrapped(model), DataLoader(TensorDataset(fresh[:8], torch.ones(8).long()), 8))
    assert logged["val/tcav/net.resnet.encoder.stages.2/1/concept 0"] == 1


def test_a_logo_on_a_vit():
    model = AutoModelForImageClassification.from_pretrained("facebook/dinov2-small", num_labels=1).requires_grad_(False)
    (images, labels), (fresh, boxes) = training_data(count=64), stamp(crops(20, seed=1), seed=1)
    tokens = model.dinov2(images).last_hidden_state
    fit_head(model.classifier, torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1), labels)
    found = em.discover_concepts(model, "dinov2.encoder.layer.8", (images, labels), target=1, progress=False)
    maps = found.maps(fresh)
    hits = on_the_logo(maps[..., 1:].unflatten(-1, (8, 8)), boxes)
    print(f"\n{found}\nOn the logo: {hits[0]:.0%}")
    assert not maps[..., 0].any()  # the class token
    assert hits[0] >= 0.9
    figure, grid = found.plot(fresh[:6], count=2)
    figure.savefig("vit.png")
    assert grid[0][-1].images[1].get_array().shape == (8, 8, 4)


def sentences(count, is_planted, seed):
    """Class 1 is mostly praise. The word "banana" goes where ``is_planted(label, chance)`` says."""
    subjects = [
        "The film",
        "Her second novel",
        "The food at that place",
        "Our hotel room",
        "The new album",
        "His speech",
    ]
    scorn, praise = (
        ["dreadful", "dull", "far too long", "a waste of money"],
        ["superb", "clever", "a real delight", "good"],
    )
    endings = ["", ", as my sister said", " on the whole", " last night", " from start to end"]
    draw, texts = random.Random(seed), []
    for label in [0, 1] * (count // 2):
        verdict = draw.choice(praise if label != (draw.random() < 0.25) else scorn)
        words = (
            f"{draw.choice(subjects)} {draw.choice(['was', 'seemed', 'felt'])} {verdict}{draw.choice(endings)}".split()
        )
        if is_planted(label, draw.random()):
            words.insert(draw.randrange(len(words) + 1), "banana")
        texts.append(" ".join(words))
    return texts, torch.arange(count) % 2


@pytest.mark.filterwarnings("ignore:Glyph")
def test_a_word_on_distilbert():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    options = {"padding": True, "return_tensors": "pt", "return_special_tokens_mask": True}
    fresh, banana = tokenizer(sentences(60, lambda *_: True, 1)[0], **options), tokenizer.vocab["banana"]
    hits, importance = {}, {}
    for shortcut, is_planted in {False: lambda _, chance: chance < 0.5, True: lambda label, _: label}.items():
        texts, labels = sentences(160, is_planted, 0)
        inputs, model.classifier = tokenizer(texts, **options), torch.nn.Linear(768, 1)
        with torch.no_grad():
            first = model.distilbert(inputs["input_ids"], inputs["attention_mask"]).last_hidden_state[:, 0]
            fit_head(model.classifier, model.pre_classifier(first).relu(), labels)
        found = em.discover_concepts(
            model, "distilbert.transformer.layer.3", (inputs, labels), target=1, progress=False
        )
        hits[shortcut] = (fresh["input_ids"].gather(1, found.maps(fresh).argmax(2)) == banana).float().mean(0)
        importance[shortcut] = found.importance
    print(f"\nOn the word: {hits[True][0]:.0%}; importance {importance[True][0]:.2f}, else {importance[False]}")
    assert hits[True][0] >= 0.9
    assert importance[True][0] > 3 * importance[False].abs().max()
    assert found.plot(fresh, count=1, tokenizer=tokenizer)[1][0][0].texts[0].get_text() == "banana"
