"""Stacking, trimming, joining and recognising a model save time, and change no value."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import BertConfig, BertForSequenceClassification

import explainmetrics as em
from explainmetrics import functional as fn


def mlp():
    return nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 3))


def shapes_seen(module):
    seen = []
    module.register_forward_hook(lambda module, args, output: seen.append(tuple(args[0].shape)))
    return seen


@pytest.mark.parametrize("score", [fn.deletion, fn.sufficiency, fn.single_deletion, fn.infidelity])
def test_copies_share_a_pass_up_to_the_batch_size(score):
    model, (maps, x), y = mlp(), torch.randn(2, 8, 12), torch.arange(8) % 3
    seen = shapes_seen(model[0])
    stacked = score(model, maps, x, y, reduction="none")
    assert len([rows for rows, _ in seen if rows > 2]) == 1
    for limit in (8, 20):
        seen.clear()
        torch.testing.assert_close(score(model, maps, x, y, reduction="none", batch_size=limit), stacked)
        assert max(rows for rows, _ in seen) == limit // 8 * 8


def test_large_activations_are_not_stacked():
    model = nn.Sequential(nn.Linear(12, 2**16), nn.Tanh(), nn.Linear(2**16, 3))
    seen, x = shapes_seen(model[0]), torch.randn(8, 12)
    fn.deletion(model, x, x, steps=3)
    assert max(rows for rows, _ in seen) == 8


class RoundedPerBatch(nn.Linear):
    def forward(self, x):
        step = x.abs().max().detach() / 30 + 1e-9
        return super().forward(x + ((x / step).round() * step - x).detach())


class AtMostTen(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.zeros(10, 3)[: len(x)]


@pytest.mark.parametrize("kind", [RoundedPerBatch, AtMostTen])
def test_a_model_that_minds_its_company_gets_its_own_batches(kind):
    model, rows = kind(12, 3), torch.randn(8, 12)
    for x in (rows, rows[[1, 0, *range(2, 8)]]):  # either of the probed rows may set the scale
        torch.testing.assert_close(fn.deletion(model, x, x), fn.deletion(model, x, x, batch_size=8))


def test_a_removal_that_changes_nothing_is_exactly_no_change():
    model, x = nn.Sequential(nn.Linear(300, 700), nn.Tanh(), nn.Linear(700, 3)), torch.zeros(3, 300)
    x[:, :3] = torch.randn(3, 3)
    maps = torch.randn(3, 300)
    found, wanted = (fn.single_deletion(model, maps, x, reduction="none", batch_size=n) for n in (None, 3))
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("left", [False, True])
def test_padding_is_cut_off_where_the_model_ignores_that(left):
    config = BertConfig(
        vocab_size=50, hidden_size=64, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.2
    )
    model, lengths = BertForSequenceClassification(config), torch.randint(3, 12, (24,))
    lengths[5] = 60
    mask = (torch.arange(60) < lengths[:, None]).long()
    mask = mask.flip(1) if left else mask  # which moves BERT's positions, so nothing may be cut
    inputs, maps = {"input_ids": torch.randint(1, 50, (24, 60)) * mask, "attention_mask": mask}, torch.rand(24, 60)
    seen = shapes_seen(model.bert.embeddings.word_embeddings)
    found = fn.comprehensiveness(model, maps, inputs, reduction="none")
    tokens = sum(rows * width for rows, width in seen)
    wanted = fn.comprehensiveness(model, maps, inputs, reduction="none", batch_size=1)
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)
    assert (tokens < 6 * 24 * 60) is not left


def test_small_batches_are_joined_but_not_for_a_foreign_explainer():
    def noise(model, x, target):
        sizes.append(len(x))
        return torch.rand_like(x)

    def reusing_a_buffer():
        buffer = torch.empty(10, 12)
        for rows, labels in DataLoader(TensorDataset(x, y), 10):
            yield buffer.copy_(rows), labels

    model, x, y, sizes = mlp(), torch.randn(100, 12), torch.arange(100) % 3, []
    seen, metrics = shapes_seen(model[0]), {"d": em.Deletion(), "s": em.MaxSensitivity(num_draws=2)}
    joined = em.evaluate(model, reusing_a_buffer(), {"d": em.Deletion()}, ["saliency", noise], progress=False)
    assert (set(sizes), (100, 12) in seen) == ({10}, True)
    apart = em.evaluate(model, (x, y), metrics, ["saliency", noise], batch_size=10, progress=False)
    stacked = em.evaluate(model, (x, y), metrics, progress=False)
    for name, scores in joined.scores.items():
        torch.testing.assert_close(scores["d"], apart.scores[name]["d"])
    torch.testing.assert_close(stacked.scores["saliency"], apart.scores["saliency"])


class Switched(nn.Linear):
    def forward(self, x):
        return self.last[0](super().forward(x))


def test_nothing_that_one_call_has_learned_serves_the_next():
    model, x = Switched(12, 3), torch.randn(8, 12)
    model.last = [lambda x: x]
    logits = fn.deletion(model, x, x)
    model.last[0] = lambda x: x.softmax(1)
    torch.testing.assert_close(fn.deletion(model, x, x), logits)
    model.last[0] = lambda x: x - x.mean(0)
    with pytest.raises(ValueError, match="depends on other rows"):
        fn.deletion(model, x, x)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
