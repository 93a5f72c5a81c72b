"""Removing a token changes that token, and nothing else of its text."""

import pytest
import torch
from torch import nn
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    LlamaConfig,
    LlamaForCausalLM,
    RobertaConfig,
    RobertaForSequenceClassification,
)

import explainmetrics as em
from explainmetrics import functional as fn
from tests.support.texts import SIZES, TEXTS, chat_tokenizer, roberta_tokenizer


def last_ids(net, call):
    """What the word embeddings get in the last pass, in which every token is removed."""
    seen = []
    with net.get_input_embeddings().register_forward_pre_hook(lambda module, args: seen.append(args[0])):
        call()
    return seen[-1]


def roberta():
    tokenizer = roberta_tokenizer()
    net = RobertaForSequenceClassification(RobertaConfig(vocab_size=len(tokenizer), **SIZES)).eval()
    return net, tokenizer, dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))


def test_the_config_shows_the_special_tokens():
    net, _, inputs = roberta()
    ids = inputs["input_ids"]
    seen = last_ids(net, lambda: fn.deletion(net, torch.rand(ids.shape), inputs, baseline=9, steps=1))
    assert torch.equal(seen[-len(ids) :], ids.where(ids < 3, 9))


@pytest.mark.parametrize("batch_size", [None, 1])
def test_berts_frame_shows_in_its_texts(batch_size):
    net, ids = (
        BertForSequenceClassification(BertConfig(vocab_size=30, **SIZES)),
        [[11, 5, 12, 0, 0], [11, 6, 12, 7, 12]],
    )
    inputs = {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(ids) != 0}
    seen = last_ids(net, lambda: fn.deletion(net, torch.rand(2, 5), inputs, steps=1, batch_size=batch_size))
    assert seen[-1].tolist() == [11, 0, 12, 0, 12]
    assert em.describe(net, inputs)["special tokens of input 'input_ids'"].conclusion == "the ids [0, 11, 12]"


def test_robertas_tokens_keep_their_positions():
    net, tokenizer, inputs = roberta()
    maps, options = torch.rand(inputs["input_ids"].shape), {"target": "prediction", "controls": False}
    wanted = fn.comprehensiveness(net, maps, inputs, baseline=tokenizer.mask_token_id)
    assert wanted != fn.comprehensiveness(net, maps, inputs, baseline=tokenizer.pad_token_id)
    assert fn.comprehensiveness(net, maps, TEXTS, forward=em.Tokenized(tokenizer)) == wanted
    result = em.evaluate(net, inputs, em.Comprehensiveness(), maps, tokenizer=tokenizer, **options)
    assert result.rows[0].mean == pytest.approx(float(wanted), abs=1e-6)
    with pytest.raises(ValueError, match=r"counts its positions.*Tokenized\(tokenizer\)"):
        fn.comprehensiveness(net, maps, inputs)


def test_integrated_gradients_start_from_the_same_removal():
    net, tokenizer, inputs = roberta()
    ids, options = inputs["input_ids"], {"layer": "roberta.embeddings", "forward": em.Tokenized(tokenizer), "target": 1}
    start = {**inputs, "input_ids": ids.where(ids < 3, tokenizer.mask_token_id)}
    rise = (net(**inputs).logits - net(**start).logits)[:, 1]
    found = em.explain(net, TEXTS, "integrated_gradients", **options).sum((1, 2))
    torch.testing.assert_close(found.float(), rise, atol=1e-3, rtol=0)


def test_a_removed_token_never_ends_a_turn():
    tokenizer = chat_tokenizer()
    ends = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    net, text = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **ends, **SIZES)), "<start>a cat<end>"
    forward = em.NextToken(em.Tokenized(tokenizer))
    seen = last_ids(net, lambda: fn.deletion(net, torch.rand(1, 4), [text], forward=forward, steps=1))
    assert tokenizer.convert_ids_to_tokens(seen[-1]) == ["<start>", "_", "_", "<end>"]
    with pytest.raises(ValueError, match="also ends a text"):
        fn.deletion(net, torch.rand(1, 4), dict(tokenizer([text], return_tensors="pt")), forward=em.NextToken())


class Reader(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.words, self.places = kind, nn.Embedding(20, 3, padding_idx=0), nn.Embedding(20, 3)

    def forward(self, ids):
        real = ids != 0
        places = real.cumsum(1) if self.kind == "counted" else torch.arange(ids.shape[1])
        if self.kind == "by length":
            real = torch.arange(ids.shape[1]) < real.sum(1, keepdim=True)
        return (self.words(ids) * (1 if self.kind == "bag" else self.places(places)) * real[..., None]).sum(1)


@pytest.mark.parametrize("kind", ["bag", "in place", "counted", "by length"])
def test_an_experiment_shows_whether_padding_can_stand_for_a_token(kind):
    net, ids, maps = Reader(kind), torch.tensor([[3, 4, 5, 6, 7], [8, 9, 2, 0, 0]]), torch.rand(2, 5)
    if kind in ("bag", "in place"):
        assert fn.deletion(net, maps, ids) == fn.deletion(net, maps, ids, baseline=0)
    else:
        with pytest.raises(ValueError, match="counts its positions"):
            fn.deletion(net, maps, ids)
