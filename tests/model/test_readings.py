"""Forms with two readings, and shortcuts that some models cannot take. Each is right, or asks for an option."""

import logging
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from transformers import BertConfig, BertForQuestionAnswering, CanineConfig, CanineForSequenceClassification

import explainmetrics as em
from explainmetrics import functional as fn
from explainmetrics.callbacks import SparsenessCallback
from tests.support.trainers import Wrapped, close, gini, validate

FLAGS = torch.tensor([0, 1] * 4)


def scores(model, data, metric, explainer="saliency", **options):
    result = em.evaluate(model, data, {"m": metric}, {"e": explainer}, progress=False, controls=False, **options)
    return result.scores["e"]["m"]


def gradient(function, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)[0]


class Ending(nn.Module):
    def __init__(self, end):
        super().__init__()
        self.body, self.head, self.gate, self.end = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1), end

    def forward(self, x):
        return self.end(self, self.body(x), x)


@pytest.mark.parametrize(
    "end",
    [
        lambda m, h, x: F.cosine_similarity(h[:, 0], h[:, 1]),
        lambda m, h, x: (h[:, 0] * h[:, 1]).sum(1),
        lambda m, h, x: F.linear(F.normalize(h[:, 0]), F.normalize(m.head.weight)),
        lambda m, h, x: (h - x).square().mean((1, 2)),
        lambda m, h, x: -(h[:, 0] - h[:, 1]).norm(dim=1),
        lambda m, h, x: torch.einsum("bi,bi->b", h[:, 0], h[:, 1]) / 2,
    ],
)
def test_a_similarity_or_a_distance_beside_flags_needs_the_task(end):
    model, x = Ending(end), torch.randn(8, 3, 4)
    with pytest.raises(ValueError, match=r"similarity.*`task"):
        fn.edit_effect(model, torch.neg, x, FLAGS)
    assert fn.edit_effect(model, torch.neg, x, FLAGS, task="regression") == close((model(-x) - model(x)).mean().item())
    assert scores(model, (x, FLAGS), em.Sparseness()).mean() == close(gini(gradient(model, x).abs()))


@pytest.mark.parametrize(
    "end",
    [
        lambda m, h, x: m.head(h).amax(1) / 2,
        lambda m, h, x: (h[:, 0].relu() * m.head.weight).sum(-1),
        lambda m, h, x: 30 * torch.tanh(m.head(h[:, 0]) / 30),
        lambda m, h, x: (m.head(h) * m.gate(h).softmax(1)).sum(1),
        lambda m, h, x: m.head(x[:, 0])[:, 0] + (h[:, 0] * h[:, 1]).sum(1),
        lambda m, h, x: h.tanh().mean(1) @ m.head.weight.T,
    ],
)
def test_a_logit_may_be_pooled_scaled_and_added_to(end):
    model, x = Ending(end), torch.randn(8, 3, 4)
    rise = (model(-x).sigmoid() - model(x).sigmoid()).flatten() * (2 * FLAGS - 1)
    assert fn.edit_effect(model, torch.neg, x, FLAGS) == close(rise.mean().item())


@pytest.mark.parametrize("axis", [1, 2])
def test_one_hot_dna_has_a_feature_for_each_base(axis):
    net = nn.Sequential(nn.Conv1d(4, 8, 7), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, 1))
    x = F.one_hot(torch.randint(4, (8, 60)), 4).float().movedim(2, axis)
    x.movedim(axis, 2)[:, 3] = 0.25  # an unknown base

    def model(x):
        return net(x.movedim(axis, 1))

    wanted = gini((x * gradient(model, x)).abs().sum(axis))
    assert scores(model, (x, torch.randn(8)), em.Sparseness(), "input_x_gradient").mean() == close(wanted)


@pytest.mark.parametrize("padding_idx", [None, 1])
@pytest.mark.parametrize("side", ["right", "left"])
def test_an_id_that_only_fills_the_ends_is_padding(padding_idx, side):
    net = nn.Sequential(nn.Embedding(50, 10, padding_idx), nn.Flatten(), nn.Linear(200, 6), nn.Tanh(), nn.Linear(6, 2))
    real = torch.arange(20) < torch.tensor([20, 6, 9, 12, 7, 15, 8, 10])[:, None]
    real = real if side == "right" else real.flip(1)
    ids = torch.randint(5, 50, (8, 20)).where(real, 4)
    maps = gradient(lambda x: net[1:](x)[range(8), FLAGS], net[0](ids)).abs().mean(2)
    wanted = gini([row[flags] for row, flags in zip(maps, real, strict=True)])
    assert scores(net, (ids, FLAGS), em.Sparseness(), layer="0").mean() == close(wanted)
    ids[0, 10] = 4  # so it is a word
    maps = gradient(lambda x: net[1:](x)[range(8), FLAGS], net[0](ids)).abs().mean(2)
    assert scores(net, (ids, FLAGS), em.Sparseness(), layer="0").mean() == close(gini(maps))


@pytest.mark.parametrize(
    "metric", [em.Comprehensiveness(), em.EditEffect(lambda x: x | {"input_ids": x["input_ids"] // 2})]
)
@pytest.mark.parametrize("target", ["label", "prediction"])
def test_a_softmax_over_positions_leaves_out_the_padding(metric, target):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = BertForQuestionAnswering(BertConfig(vocab_size=50, initializer_range=0.3, **sizes)).eval()
    ids = torch.randint(5, 50, (8, 12))

    def score(padding):
        padded = F.pad(ids, (0, padding))
        data = {"input_ids": padded, "attention_mask": (padded != 0).long()}, torch.full((8,), 5)
        options = {"layer": "bert.embeddings", "forward": lambda model, x: model(**x).start_logits, "target": target}
        result = em.evaluate(model, data, {"m": metric}, "input_x_gradient", controls=False, progress=False, **options)
        return next(iter(result.scores.values()))["m"]

    torch.testing.assert_close(score(20), score(0), atol=1e-5, rtol=1e-3)


def test_signed_attributions_for_two_classes_must_say_whose_they_are():
    model, x = nn.Linear(5, 2), torch.randn(8, 5)
    of_one = (x * (model.weight[1] - model.weight[0])).detach()
    with pytest.raises(ValueError, match="'of'"):
        scores(model, (x, FLAGS), em.Deletion(), of_one)
    wanted = fn.deletion(model, of_one * (2 * FLAGS[:, None] - 1), x, FLAGS, reduction="none")
    torch.testing.assert_close(scores(model, (x, FLAGS), em.Deletion(), (of_one, {"of": "output"})), wanted)


def test_sequence_first_data_is_not_cut_along_time():
    memory, x = nn.LSTM(6, 2), torch.randn(50, 8, 6)

    def model(x):
        return memory(x)[0][-1]

    with pytest.raises(ValueError, match=r"first dimension.*\[data\]"):
        scores(model, x, em.Sparseness(), target=0)
    wanted = gini(gradient(lambda x: model(x)[:, 0], x).transpose(0, 1).abs())
    assert scores(model, [x], em.Sparseness(), target=0).mean() == close(wanted)


def test_padding_stays_for_a_model_that_downsamples():
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 128}
    config = CanineConfig(**sizes, initializer_range=0.2, num_hash_buckets=128, max_position_embeddings=128)
    model = CanineForSequenceClassification(config).eval()
    mask = (torch.arange(64) < torch.tensor([12, 12, 31, 41, 64, 21, 25, 33] * 2)[:, None]).long()
    ids, options = torch.randint(3, 50, (16, 64)) * mask, {"baseline": 0, "segments": 16}
    maps = em.explain(
        model, {"input_ids": ids, "attention_mask": mask}, "occlusion", target=0, attribute_kwargs=options
    )
    wanted = model(ids, mask).logits - model(ids * (torch.arange(64) >= 16), mask).logits
    torch.testing.assert_close(maps[:, :16].sum(1), wanted[:, 0], atol=1e-4, rtol=0)


def test_batches_are_not_joined_for_a_model_that_clamps_to_their_peak():
    net, x = nn.Sequential(nn.Linear(10, 8), nn.Tanh(), nn.Linear(8, 3)), torch.randn(64, 10)
    x[40] += 8

    def model(x):
        return net(x.clamp(min=x.detach().max() - 9))

    wanted = [gini(gradient(lambda x: model(x)[:, 0], part).abs()) for part in x.split(16)]
    found = scores(model, DataLoader(TensorDataset(x), 16), em.Sparseness(), target=0)
    assert found.view(4, 16).mean(1).tolist() == close(wanted)


def test_a_result_and_a_callback_say_what_is_explained(caplog):
    model, data = nn.Linear(10, 3), DataLoader(TensorDataset(torch.randn(8, 10), FLAGS), 4)
    line = "the output for each sample's label; task: multiclass; input 'input' (B, 10); padding: none"
    assert str(em.evaluate(model, data, em.Sparseness(), progress=False)).splitlines()[0] == f"Explained: {line}"
    callback = SparsenessCallback()
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    with caplog.at_level(logging.INFO, logger.name), mock.patch.object(logger, "handlers", [caplog.handler]):
        for _ in range(2):
            validate([callback], Wrapped(model), data)
    said = {id(x): x.message for x in caplog.records if "explains" in x.message}
    assert [x.split("; input")[0] for x in said.values()] == [f"SparsenessCallback explains {line.split('; input')[0]}"]


def test_baselines_that_differ_are_pointed_out():
    model, x, lime = nn.Linear(4, 2), torch.randn(6, 4), ("lime", {"baseline": 0.5})
    assert not em.evaluate(model, x, em.Deletion(baseline=0.5), lime, target="prediction", progress=False).notes
    assert not em.evaluate(
        model, x, em.Deletion(baseline=0), ["lime", "saliency"], target="prediction", progress=False
    ).notes
    for metric, explainer in ((em.Deletion(), lime), (em.Deletion(baseline=x.mean(0)), "integrated_gradients")):
        with pytest.warns(UserWarning, match="different baselines"):
            em.evaluate(model, x, metric, explainer, target="prediction", progress=False)
