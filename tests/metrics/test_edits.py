"""The effect of an edit, against the same passes by hand."""

import random

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import LlamaConfig, LlamaForCausalLM, RobertaConfig, RobertaForSequenceClassification

import explainmetrics as em
from explainmetrics import functional as fn
from explainmetrics.callbacks import AttributionCallback
from tests.support.texts import SIZES, TEXTS, chat_tokenizer, roberta_tokenizer
from tests.support.trainers import Wrapped, close, validate

X, Y = torch.randn(40, 1, 4, 4, generator=torch.Generator().manual_seed(0)), torch.arange(40) % 3


def cnn(outputs=3):
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8, outputs)).requires_grad_(False)


def stamp(images):
    images[..., :2, :2] = 5  # in place
    return images


def each(net, edit, inputs=X, labels=Y, **options):
    return fn.edit_effect(net, edit, inputs, labels, reduction="none", **options).tolist()


def test_each_measure():
    net, before = cnn(), X.clone()
    stamped, intact = net(stamp(X.clone())), net(X)
    change, ours, theirs = stamped.softmax(1) - intact.softmax(1), stamped.argmax(1), intact.argmax(1)
    assert each(net, stamp) == close(change[range(40), Y].tolist())
    assert each(net, stamp, labels=None) == close(change[range(40), theirs].tolist())
    assert each(net, stamp, activation=None) == close((stamped - intact)[range(40), Y].tolist())
    assert each(net, stamp, measure="flips") == (ours != theirs).tolist() != [0] * 40
    assert each(net, stamp, measure="accuracy") == ((ours == Y).int() - (theirs == Y).int()).tolist()
    assert each(net, lambda x, labels: x + labels.view(-1, 1, 1, 1))[::3] == [0] * 14
    assert torch.equal(X, before)


def test_one_logit_findings_and_a_regression():
    net, y = cnn(1), Y % 2
    stamped, intact = net(stamp(X.clone()))[:, 0], net(X)[:, 0]
    assert each(net, stamp, labels=y) == close(((stamped.sigmoid() - intact.sigmoid()) * (2 * y - 1)).tolist())
    assert each(net, stamp, labels=X[:, 0, 0, 0]) == close((stamped - intact).tolist())
    with pytest.raises(ValueError, match="A regression has no flips"):
        each(net, stamp, labels=X[:, 0, 0, 0], measure="flips")
    net, findings = cnn(), (X[:, 0, 0, :3] > 0).long()
    right = [((net(x)[:, 2] > 0) == findings[:, 2]).int() for x in (stamp(X.clone()), X)]
    result = em.evaluate(net, (X, findings), {"x": em.EditEffect(stamp, measure="accuracy")}, target=2)
    assert result.scores["model"]["x"].tolist() == (right[0] - right[1]).tolist()


def test_a_run_of_edits_alone_takes_no_gradient():
    net, modes = cnn(), []
    net.register_forward_hook(lambda *_: modes.append(torch.is_grad_enabled()))
    wanted, metrics = np.mean(each(net, stamp)), {"logo": em.EditEffect(stamp)}
    assert em.evaluate(net, (X, Y), metrics).means() == close({"model/logo": wanted})
    callback = AttributionCallback(metrics, log_figures=True)
    assert validate([callback], Wrapped(net), DataLoader(TensorDataset(X, Y), 7)) == close({"val/logo": wanted})
    assert not any(modes)
    mixed = em.evaluate(net, (X, Y), {**metrics, "sparseness": em.Sparseness()})
    assert mixed.means()["saliency/logo"] == close(wanted)


def test_groups_slices_comparisons_and_the_page(tmp_path):
    nets, groups = [cnn(), cnn()], np.arange(40) // 4
    first, second = (em.evaluate(net, (X, Y), em.EditEffect(stamp), target=1, groups=groups) for net in nets)
    effects = [np.array(each(net, stamp, labels=[1] * 40)) for net in nets]
    assert first.by("label")[2].rows[0].mean == close(effects[0][2::3].mean())
    assert first.against(second).rows[0].difference == close((effects[0] - effects[1]).mean())
    assert all(x in first.against(second).to_html() for x in ("the first model", "the second model"))
    first.save(tmp_path / "audit.json")
    assert all(
        x in em.Evaluation.load(tmp_path / "audit.json").to_html() for x in ("without an edit", "data:image/png")
    )
    with pytest.raises(ValueError, match="edit"):
        first.against(em.evaluate(nets[1], (X, Y), em.EditEffect(torch.neg), target=1, groups=groups))


@pytest.mark.parametrize(
    "noise",
    [
        torch.randn_like,
        lambda x: torch.tensor(np.random.normal(size=x.shape)),
        lambda x: torch.tensor([random.random() for _ in x]).view(-1, 1, 1, 1),
    ],
)
def test_a_random_edit_follows_the_seed_and_no_batch(noise):
    def edit(x):
        return x + noise(x)

    net, x = cnn(), X[:1].expand(40, -1, -1, -1)
    states = torch.get_rng_state(), random.getstate()
    wanted = each(net, edit, x, seed=3)
    assert (torch.equal(states[0], torch.get_rng_state()), states[1]) == (True, random.getstate())
    assert len({*wanted}) == 40
    assert each(net, edit, x, seed=3, batch_size=7) == close(wanted) != each(net, edit, x)
    assert em.evaluate(net, (x, Y), {"x": em.EditEffect(edit)}, seed=3).scores["model"]["x"].tolist() == close(wanted)
    assert each(net, edit, control=lambda x: edit(x)) == [0] * 40


@pytest.mark.parametrize("size", [2, 32])
@pytest.mark.parametrize("seed", range(6))
def test_an_edit_that_mixes_rows_keeps_its_batch(size, seed):
    def total(x):
        return x.sum(1)

    rare, options = torch.eye(size)[:, :1], {"task": "regression", "seed": seed}
    effects = each(total, lambda x: x[torch.randperm(len(x))], rare, None, **options)
    assert sum(effects) == 0
    assert np.count_nonzero(each(cnn(), lambda x: x[torch.randperm(len(x))], seed=seed)) > 30


def test_an_edit_gets_the_loaders_own_batches():
    x, y = torch.arange(64.0)[:, None] // 8, torch.randn(64)
    result = em.evaluate(
        nn.Linear(1, 1), DataLoader(TensorDataset(x, y), 8), {"x": em.EditEffect(lambda x: x.roll(1, 0))}
    )
    assert not result.scores["model"]["x"].any()


def test_one_draw_per_call_is_a_draw_per_sample():
    effects = each(lambda x: x[:, 0], lambda x: x + torch.rand(()), torch.zeros(200, 1), None, task="regression")
    assert len({*effects}) == 200
    assert np.mean(effects) == pytest.approx(0.5, abs=0.08)


def test_the_control_shares_the_draws_of_an_edit_that_needs_its_batch():
    def hiding(fill):
        return lambda x: torch.where(torch.rand_like(x) < 0.5, fill(x), x)

    effects = each(cnn(), hiding(lambda x: x.mean(0)), X - X.mean(0), control=hiding(torch.zeros_like))
    assert effects == close([0] * 40)


def test_a_frame_keeps_its_index_and_its_dtypes():
    table = pd.DataFrame({"a": np.arange(70.0), "n": np.arange(70) % 3}).sample(frac=1, random_state=0)
    model = LinearRegression().fit(table, table.a + table.n)

    def edit(rows):
        return rows.assign(a=table.a + (rows.n.astype(str) == "1"))

    result = em.evaluate(
        model,
        table,
        {
            "x": em.EditEffect(edit),
            "shuffled": em.EditEffect(lambda rows: rows.assign(n=np.random.permutation(rows.n))),
        },
    )
    assert result.scores["model"]["x"].tolist() == close((1.0 * (table.n == 1)).tolist())
    assert result.scores["model"]["shuffled"].abs().max() > 0.9
    assert result.means()["model/shuffled"] == close(0)


def test_raw_texts():
    tokenizer, labels = roberta_tokenizer(), [0, 1, 1, 0]
    net = RobertaForSequenceClassification(RobertaConfig(vocab_size=len(tokenizer), **SIZES)).eval()

    def edit(texts):
        return [f"Far away, {text}" for text in texts]

    after, before = (
        net(**tokenizer(x, padding=True, return_tensors="pt")).logits.softmax(1) for x in (edit(TEXTS), TEXTS)
    )
    wanted, options = (after - before)[range(4), labels].tolist(), {"forward": em.Tokenized(tokenizer), "batch_size": 3}
    assert each(net, edit, TEXTS, labels, **options) == close(wanted)

    def dropout(texts):
        return [" ".join(word for word in text.split() if random.random() < 0.6) for text in texts]

    assert each(net, dropout, TEXTS, labels, **options) == close(
        each(net, dropout, TEXTS, labels, forward=options["forward"])
    )
    metrics = {"x": em.EditEffect(edit), "sparseness": em.Sparseness()}
    result = em.evaluate(net, (TEXTS, labels), metrics, layer="roberta.embeddings", **options)
    assert result.scores["saliency"]["x"].tolist() == close(wanted)


def test_an_edited_prompt_keeps_its_answer():
    tokenizer = chat_tokenizer()
    net, forward = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **SIZES)).eval(), em.Answer(tokenizer)
    data = {"prompt": [[{"role": "user", "content": text}] for text in TEXTS], "answer": ["a cat"] * 4}

    def edit(batch):
        return {**batch, "prompt": [[{"role": "system", "content": "who"}, *chat] for chat in batch["prompt"]]}

    wanted = (forward(net, edit(data)) - forward(net, data))[:, 0].tolist()
    assert each(net, edit, data, None, forward=forward) == close(wanted, 1e-4)


def test_a_dataframe_and_an_estimator():
    table = pd.DataFrame({"age": X[:, 0, 0, 0].double(), "owns": (Y > 0).numpy()})
    model = LogisticRegression().fit(table, Y % 2)
    wanted = (model.predict_proba(table.assign(owns=~table.owns)) - model.predict_proba(table))[:, 1]
    found = each(model, lambda frame: frame.assign(owns=~frame.owns)[["owns", "age"]], table, [1] * 40)
    assert found == close(wanted.tolist())


def test_a_segmentation_keeps_its_pixels():
    net = nn.Conv2d(1, 2, 3, padding=1).requires_grad_(False)
    where = net(X).argmax(1) == 1
    wanted = ((net(stamp(X.clone())) - net(X))[:, 1] * where).sum((1, 2)) / where.sum((1, 2))
    found = each(net, stamp, labels=None, forward=em.Segmentation(1), activation=None)
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_an_edit_that_returns_no_batch_is_refused():
    for edit in (lambda x: None, lambda x: x[:1]):
        with pytest.raises(ValueError, match="must return the edited inputs"):
            each(cnn(), edit)
