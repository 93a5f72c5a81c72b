"""Data and models as they come give what clean tensors give."""

import datasets
import numpy as np
import pandas as pd
import pytest
import shap
import torch
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch import nn
from torch.utils.data import DataLoader
from transformers import RobertaConfig, RobertaForSequenceClassification

import explainmetrics as em
from explainmetrics import functional as fn
from tests.support.texts import SIZES, TEXTS, roberta_tokenizer
from tests.support.trainers import close

pytestmark = pytest.mark.filterwarnings("ignore:Concept")
QUIET = {"controls": False, "progress": False}


def scores(net, data, explainer="input_x_gradient", **options):
    result = em.evaluate(net, data, [em.Sparseness(), em.Deletion(steps=3)], {"x": explainer}, **QUIET, **options)
    return torch.cat(list(result.scores["x"].values())).tolist()


def cnn():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3))


@pytest.mark.parametrize("form", ["lists", "torch", "loader", "dict", "stream"])
def test_images_and_labels_under_a_datasets_names(form):
    net, x, y = cnn(), torch.randn(40, 1, 4, 4), torch.arange(40) % 3
    columns = {"image": x, "label": y, "file": [f"{n}.png" for n in range(40)]}
    rows = datasets.Dataset.from_dict({key: x if key == "file" else x.tolist() for key, x in columns.items()})
    forms = {"lists": rows, "torch": rows.with_format("torch"), "dict": columns, "stream": rows.to_iterable_dataset()}
    assert scores(net, forms.get(form) or DataLoader(forms["torch"], 7)) == close(scores(net, (x, y)))


def test_a_dataset_of_texts_or_of_ragged_ids():
    tokenizer, labels = roberta_tokenizer(), [0, 1, 1, 0]
    net = RobertaForSequenceClassification(RobertaConfig(vocab_size=len(tokenizer), **SIZES))
    rows = datasets.Dataset.from_dict({"text": TEXTS, "label": labels, "label_text": list("abba")})
    options = {"layer": "roberta.embeddings", "forward": em.Tokenized(tokenizer)}
    wanted, ids = scores(net, (TEXTS, labels), **options), rows.map(lambda row: tokenizer(row["text"]))
    for data in (rows, (rows["text"], rows["label"]), ids):
        assert scores(net, data, **options) == close(wanted)
    assert scores(net, ids, layer="roberta.embeddings", tokenizer=tokenizer) == close(wanted)
    marked = rows.add_column("regions", [["cats", "mat"], ["dog"], ["far"], ["mat"]])
    found, wanted = (em.evaluate(net, x, em.TokenF1(), **options, **QUIET).means() for x in (marked, marked.to_dict()))
    assert found == wanted

    def study(examples):
        options = {"targets": [1], "pool": "mean", "forward": em.Tokenized(tokenizer), "progress": False}
        return em.run_tcav(net, "roberta.encoder.layer.0", {"x": examples}, ["who", "a mat"], rows, **options).rows[0]

    assert study(ids).magnitude == close(study(TEXTS).magnitude)


class Listener(nn.Module):
    """Its mean would count any padding."""

    def __init__(self):
        super().__init__()
        self.filters, self.head = nn.Conv1d(1, 4, 3), nn.Linear(4, 2)

    def forward(self, waves):
        return self.head(self.filters(waves.reshape(len(waves), 1, -1)).tanh().mean(2))


@pytest.mark.parametrize("form", [lambda x: x, torch.Tensor.numpy, torch.Tensor.tolist, lambda x: x[None]])
def test_each_waveform_scores_as_it_does_alone(form):
    net, waves, y = Listener(), [torch.randn(length) for length in (9, 14, 20, 14, 9, 14)], [0, 1, 0, 1, 1, 0]
    alone = [em.explain(net, x[None], "input_x_gradient", target=label) for x, label in zip(waves, y, strict=True)]
    areas = [fn.deletion(net, maps, x[None], [label], steps=3) for maps, x, label in zip(alone, waves, y, strict=True)]
    given = [form(x) for x in waves]
    assert scores(net, (given, y), groups=list("aabbcc")) == close([*map(float, [*map(fn.sparseness, alone), *areas])])
    for found, wanted in zip(em.explain(net, given, "input_x_gradient", target=y), alone, strict=True):
        torch.testing.assert_close(found.flatten(), wanted[0])


def test_waveforms_as_concept_examples():
    net, sets = Listener(), [[torch.randn(length) + shift for length in (9, 9, 12, 20)] for shift in (1, 0)]
    means = [torch.stack([net.filters(x[None]).mean(1) for x in waves]).mean(0) for waves in sets]
    report = em.run_tcav(net, "filters", {"x": sets[0]}, sets[1], sets[1], targets=[0], pool="mean", progress=False)
    assert torch.cosine_similarity(report.cavs["filters"].vectors[0], means[0] - means[1], 0).item() == close(1)


def frame(size=60, seed=0):
    draw = np.random.default_rng(seed)
    colour = pd.Categorical(draw.choice(["red", "green", "blue"], size), ["red", "green", "blue"])
    return pd.DataFrame({"age": draw.normal(size=size), "colour": colour, "owns": draw.random(size) < 0.5})


def numbers(table):
    return torch.tensor(np.stack([table.age, table.colour.cat.codes, table.owns], 1)).float()


def test_categories_and_flags_become_numbers_and_keep_their_names():
    net, table, y = nn.Linear(3, 2), frame(), torch.arange(60) % 2
    wanted, later = scores(net, (numbers(table), y)), table[30:][["owns", "age", "colour"]]
    later = later.assign(colour=later.colour.cat.reorder_categories(["blue", "red", "green"]))
    assert scores(net, (table, y)) == close(wanted) == scores(net, [(table[:30], y[:30]), (later, y[30:])])
    assert "colour" in em.evaluate(net, iter([(table, y)]), em.Sparseness(), **QUIET).to_html()
    with pytest.raises(TypeError, match="'colour' holds strings"):
        scores(net, (table.astype({"colour": object}), y))


def test_a_concepts_columns_follow_the_datas():
    net, negatives, data = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)), frame(seed=1), frame(seed=2)
    old = frame().query("age > 0")

    def cav(examples):
        return em.run_tcav(net, "1", {"old": examples}, negatives, data, targets=[0], progress=False).cavs["1"].vectors

    other = old[["owns", "colour", "age"]].assign(colour=old.colour.cat.reorder_categories(["blue", "red", "green"]))
    torch.testing.assert_close(cav(other), cav(numbers(old)))
    with pytest.raises(ValueError, match=r"differ in the columns \['age', 'years'\]"):
        cav(old.rename(columns={"age": "years"}))


@pytest.mark.parametrize("dtype", ["category", object])
def test_a_pipeline_gets_its_frames_and_names_its_classes(dtype):
    table = frame().astype({"colour": object}).astype({"colour": dtype})
    y = pd.Series(np.where((table.age > 0) ^ (table.colour == "red"), "yes", "no"))
    encoder = make_column_transformer((OneHotEncoder(), ["colour"]), remainder="passthrough")
    pipeline = make_pipeline(encoder, RandomForestClassifier(10, random_state=0)).fit(table, y)
    own = np.arange(60), (y == "yes").to_numpy(int)
    blanks = {"age": 0.0, "colour": "blue", "owns": False}
    without = [pipeline.predict_proba(table.assign(**{name: x}))[own] for name, x in blanks.items()]
    wanted = pipeline.predict_proba(table)[own][:, None] - np.stack(without, 1)
    for model in (pipeline, pipeline.predict_proba):
        np.testing.assert_allclose(em.explain(model, table, "occlusion", target=y), wanted, atol=1e-6)
    np.testing.assert_allclose(em.explain(pipeline, table[3:4], "occlusion", target=y[3:4]), wanted[3:4], atol=1e-6)
    usual = pd.Series({"owns": False, "colour": "red"})
    red = em.explain(pipeline, table, "occlusion", target=y, attribute_kwargs={"baseline": usual})[:, 1]
    np.testing.assert_allclose(
        red, (pipeline.predict_proba(table) - pipeline.predict_proba(table.assign(colour="red")))[own], atol=1e-6
    )
    result = em.evaluate(pipeline.predict_proba, (table, y), em.Deletion(steps=3), "occlusion", progress=False)
    metric = em.Deletion(pipeline, steps=3)
    assert result.rows[0].mean == close(float(metric(wanted, table, y)))
    assert all(word in result.to_html() for word in ("colour", "true: yes"))
    with pytest.raises(ValueError, match="'occlusion'"):
        em.evaluate(pipeline, (table, y), em.Sparseness())


def test_predict_of_a_regressor_and_of_a_classifier():
    x = np.random.default_rng(0).normal(size=(50, 3))
    regressor, y = LinearRegression().fit(x, x @ [1, -2, 0]), np.digitize(x[:, 0], [-0.5, 0.5]) * 10 + 1
    np.testing.assert_allclose(em.explain(regressor.predict, x, "kernel_shap"), x * [1, -2, 0], atol=1e-6)
    classifier = LogisticRegression().fit(x, y)
    wanted = (classifier.predict(x) == y) * 1.0 - (classifier.predict(x * [0, 1, 1]) == y)
    np.testing.assert_allclose(em.explain(classifier.predict, x, "occlusion", target=y)[:, 0], wanted)
    wrapped = scores(lambda rows: classifier.predict_proba(rows), (x, y // 10), "occlusion")
    assert scores(classifier.predict_proba, (x, y), "occlusion") == close(wrapped)


@pytest.mark.parametrize("form", ["one output", "class 1", "class 0", "both"])
def test_a_binary_shap_explanation_is_turned_to_each_samples_class(form):
    x = np.random.default_rng(0).normal(size=(40, 4))
    y = (x @ [2, -1, 0.5, 0] > 0).astype(int)
    kind = GradientBoostingClassifier if form == "one output" else RandomForestClassifier
    trees = kind(n_estimators=10, random_state=0).fit(x, y)
    found = shap.TreeExplainer(trees)(x)
    of_class_1 = found.values if form == "one output" else found.values[..., 1]
    given = found[..., int(form[-1])] if form.startswith("class") else found
    wanted = float(fn.relevance_gain(trees, of_class_1 * (2 * y[:, None] - 1), x, y))
    assert wanted > 0.1
    assert float(fn.relevance_gain(trees, given, x, y)) == close(wanted)
    assert float(em.RelevanceGain(trees.predict_proba)(given, x, y)) == close(wanted)
    assert em.evaluate(trees, (x, y), em.RelevanceGain(), given, **QUIET).rows[0].mean == close(wanted)


def test_one_logit_and_a_frame_of_attributions_in_update():
    net, x = nn.Linear(4, 1, bias=False), torch.randn(30, 4)
    y, values = (net(x)[:, 0] > 0).long(), (x * net.weight).detach()
    explanation = shap.Explanation(values.numpy(), np.zeros(30), x.numpy())
    assert float(fn.faithfulness_correlation(net, explanation, x, y)) == close(1)
    table, maps = (pd.DataFrame(z.numpy(), columns=list("abcd")) for z in (x, values * (2 * y[:, None] - 1)))
    assert float(em.FaithfulnessCorrelation(net)(maps[list("dcab")], table, y)) == close(1)


def test_one_probability_from_outside_torch_is_not_squashed_again():
    x = np.random.default_rng(0).normal(size=(20, 3))
    y = (x[:, 0] > 0).astype(int)
    classifier = LogisticRegression().fit(x, y)

    def of_class_1(rows):
        return classifier.predict_proba(rows)[:, 1]

    with pytest.raises(ValueError, match='activation="probability"'):
        fn.deletion(of_class_1, x, x, y)
    assert float(fn.deletion(of_class_1, x, x, y, activation="probability")) == close(
        float(fn.deletion(classifier, x, x, y))
    )


def test_a_baseline_of_means_is_matched_by_name_and_keeps_its_fractions():
    table = pd.DataFrame(np.random.default_rng(0).integers(2, size=(30, 3)), columns=list("abc"))
    model, means = LinearRegression().fit(table, table @ [1, 2, 3]), table.mean()[list("cab")]
    wanted = (table - table.mean()).to_numpy() * [1, 2, 3]
    np.testing.assert_allclose(
        em.explain(model, table, "occlusion", attribute_kwargs={"baseline": means}), wanted, atol=1e-6
    )
    assert float(em.SingleDeletion(model, baseline=means)(wanted, table)) == close(1)
    with pytest.raises(ValueError, match="has fractions"):
        em.explain(
            lambda x: x.sum(1).float(), table, "occlusion", task="regression", attribute_kwargs={"baseline": means}
        )
