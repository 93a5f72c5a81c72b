"""Raw texts, pairs and rationales in the forms that users have them."""

import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    LlamaConfig,
    LlamaForSequenceClassification,
    RobertaConfig,
    RobertaForSequenceClassification,
)

import explainmetrics as em
from explainmetrics import functional as fn
from explainmetrics.callbacks import AttributionCallback
from tests.support.texts import SIZES, TEXTS, roberta_tokenizer
from tests.support.trainers import Wrapped, close, validate

TOKENIZER, LABELS = roberta_tokenizer(), [0, 1, 1, 0]
OPTIONS = {"layer": "roberta.embeddings", "forward": em.Tokenized(TOKENIZER)}
WORDS = [["cats", "a MAT"], "dog", ["far away"], ["the"]]
SPANS = [[(4, 8), (16, 21)], (2, 5), [(7, 16)], [(0, 3), (14, 17)]]
FLAGS = [[0, 1, 0, 0, 1, 0], [0, 1, 0], [0, 0, 1, 0], [1, 0, 0, 0, 1, 0]]
TOKENS = [[2, 3, 6, 7], [2], [3, 4], [1, 5]]


@pytest.fixture
def net():
    return RobertaForSequenceClassification(RobertaConfig(vocab_size=len(TOKENIZER), **SIZES)).eval()


def scores(net, data, metric=None, **options):
    result = em.evaluate(net, data, {"x": metric or em.Sparseness()}, controls=False, **{**OPTIONS, **options})
    return result.scores["saliency"]["x"].tolist()


def encoded(*columns):
    return dict(TOKENIZER(*columns, padding=True, return_tensors="pt"))


def test_words_have_the_sum_of_their_tokens(net):
    words = em.explain_words(net, TEXTS, "input_x_gradient", **OPTIONS)
    maps = em.explain(net, encoded(TEXTS), "input_x_gradient", layer=OPTIONS["layer"])[0].sum(1)
    wanted = {"The": maps[1], "cats": maps[2:4].sum(), "sat": maps[4], "on": maps[5], "a": maps[6], "mat": maps[7]}
    assert dict(words[0]) == close({word: x.item() for word, x in {**wanted, ".": maps[8]}.items()})
    assert [word.text for word in em.explain_words(net, [("A zebra", "Who?")], **OPTIONS)[0]] == [
        "A",
        "zebra",
        "Who",
        "?",
    ]


def wanted_overlap(net, tokens, k=2):
    maps, found = em.explain(net, TEXTS, target=LABELS, **OPTIONS).mean(2), []
    for row, marked, ids in zip(maps, tokens, TOKENIZER(TEXTS)["input_ids"], strict=True):
        top = set((row[1 : len(ids) - 1].topk(k).indices + 1).tolist())
        found.append((2 * len(top & {*marked}) / (k + len(marked)), len(top & {*marked}) / len(top | {*marked})))
    return list(zip(*found, strict=True))


@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize(
    ("regions", "tokens"),
    [(WORDS, TOKENS), (SPANS, TOKENS), (pd.Series(WORDS), TOKENS), (FLAGS, [[2, 3, 6], [2], [3], [1, 5]])],
)
def test_rationales_beside_raw_texts(net, regions, tokens, batch_size):
    for metric, wanted in zip((em.TokenF1(k=2), em.TokenIOU(k=2)), wanted_overlap(net, tokens), strict=True):
        assert scores(net, (TEXTS, LABELS, regions), metric, batch_size=batch_size) == close(wanted)
    flags = torch.tensor([[place in marked for place in range(10)] for marked in tokens])
    wanted = scores(net, (encoded(TEXTS), LABELS, flags), em.RelevanceMassAccuracy())
    data = {"text": TEXTS, "label": LABELS, "regions": regions}
    assert scores(net, data, em.RelevanceMassAccuracy(), batch_size=batch_size) == close(wanted)


@pytest.mark.parametrize(
    "regions",
    [
        [["sat", "mat"], ["dog", "ran"], ["who", "far"], ["is", "on"]],
        [[(9, 12), (18, 21)], [(2, 5), (6, 9)], [(0, 3), (8, 11)], [(8, 10), (11, 13)]],
    ],
)
def test_rationales_that_a_loader_has_transposed(net, regions):
    loader = DataLoader(list(zip(TEXTS, LABELS, regions, strict=True)), 2)
    forward = em.Tokenized(TOKENIZER, lambda module, inputs: module.net(**inputs))
    callback = AttributionCallback({"f1": em.TokenF1(k=2)}, layer="net.roberta.embeddings", forward=forward)
    wanted = sum(wanted_overlap(net, [[4, 7], [2, 3], [1, 3], [3, 4]])[0]) / 4
    assert validate([callback], Wrapped(net), loader) == close({"val/f1": wanted})


@pytest.mark.parametrize(("marks", "message"), [(["cat"], "no word or phrase"), ([(4, 99)], "22 characters")])
def test_a_rationale_that_is_not_in_its_text_is_refused(net, marks, message):
    with pytest.raises(ValueError, match=message):
        scores(net, (TEXTS[:1], [0], [marks]), em.TokenF1())


def test_k_is_a_count_a_share_or_the_rationales_length():
    maps, regions = torch.tensor([[5.0, 4, 3, 2, 1]]), torch.tensor([[1, 0, 1, 0, 0]])
    assert [float(fn.token_f1(maps, regions, k=k)) for k in (None, 1, 0.6, 9)] == close([1 / 2, 2 / 3, 4 / 5, 4 / 7])
    with pytest.raises(ValueError, match="`k` must be"):
        em.TokenIOU(k=1.5)


def test_the_names_of_labels_are_no_second_sentence(net):
    wanted, names = scores(net, (TEXTS, LABELS)), ["far away" if x else "a cat" for x in LABELS]
    assert scores(net, {"text": TEXTS, "label": LABELS, "label_text": names}) == wanted
    with pytest.raises(ValueError, match="names of classes"):
        scores(net, DataLoader(list(zip(TEXTS, ["no", "yes", "yes", "no"], strict=True)), 4), target="prediction")
    for other in (names, ["id0", "id1", "id2", "id3"]):
        data = {"other": other, "text": TEXTS, "label": LABELS}
        assert scores(net, data, forward=em.Tokenized(TOKENIZER, columns="text")) == wanted
        with pytest.raises(ValueError, match="columns="):
            scores(net, data)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_pairs_are_never_transposed(net, count):
    queries, documents, labels = TEXTS[:count], TEXTS[::-1][:count], LABELS[:count]
    pairs, wanted = list(zip(queries, documents, strict=True)), scores(net, (encoded(queries, documents), labels))
    loader = DataLoader(list(zip(pairs, labels, strict=True)), 2)
    for data in (
        (pairs, labels),
        ((queries, documents), labels),
        {"q": queries, "d": documents, "label": labels},
        loader,
    ):
        assert scores(net, data, batch_size=2) == close(wanted)
    assert scores(net, pairs, target=1) == close(scores(net, DataLoader(pairs, 2), target=1))
    maps = em.explain(net, encoded(queries, documents), **OPTIONS)
    torch.testing.assert_close(em.explain(net, pairs, **OPTIONS), maps)


def test_two_by_two_texts_of_unknown_origin_are_refused(net):
    with pytest.raises(ValueError, match="could be two pairs"):
        scores(net, [([tuple(TEXTS[:2]), tuple(TEXTS[2:])], torch.tensor([0, 1]))])


def test_a_cut_text_is_reported(net):
    tokenizer = roberta_tokenizer()
    tokenizer.model_max_length, options = 6, {"layer": "roberta.embeddings", "forward": em.Tokenized(tokenizer)}
    with pytest.warns(UserWarning, match="6 tokens and were cut"):
        assert "were cut" in em.evaluate(net, (TEXTS, LABELS), em.Sparseness(), **options).notes[0]
    assert not em.evaluate(net, (TEXTS[1:2], [0]), em.Sparseness(), **options).notes  # which just fits


def test_padding_on_the_left_must_not_move_the_positions():
    tokenizer = roberta_tokenizer()
    tokenizer.padding_side, config = "left", {"vocab_size": len(tokenizer), "pad_token_id": 1, **SIZES}
    with pytest.raises(ValueError, match="padding_side"):
        em.explain(
            BertForSequenceClassification(BertConfig(**config)), TEXTS, "occlusion", forward=em.Tokenized(tokenizer)
        )
    net = LlamaForSequenceClassification(LlamaConfig(**config))  # whose positions are relative
    left, right = (
        em.explain_words(net, TEXTS, "occlusion", forward=em.Tokenized(x))[1] for x in (tokenizer, TOKENIZER)
    )
    assert dict(left) == close(dict(right), 1e-4)
