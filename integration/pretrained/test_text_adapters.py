"""Raw texts and a language model's next token, against plain autograd."""

from functools import cache

import pytest
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig, BertForSequenceClassification

import explainmetrics as em
from tests.support import reference
from tests.support.adapters import check_everywhere, gradients_at, text_curve
from tests.support.trainers import close

TEXTS = ["The capital of France is", "She opened the", "One, two, three, four, five,", "Thank you very"]
CONCEPTS = {"numbers": [f"{n}, {n + 1}, {n + 2}," for n in range(3, 40, 7)]}
NEGATIVES = ["It was a dark", "We walked to the", "Dogs like to", "In the beginning", "He said that", "My favourite"]


@cache
def gpt():
    """distilgpt2, and what each prompt gives alone, without padding."""
    net, tokenizer = (kind.from_pretrained("distilbert/distilgpt2") for kind in (AutoModelForCausalLM, AutoTokenizer))
    tokenizer.pad_token, rows = tokenizer.eos_token, []
    for text in TEXTS:
        ids, modules = tokenizer(text, return_tensors="pt")["input_ids"], [net.transformer.wte, net.transformer.h[3]]
        token = net(ids).logits[0, -1].argmax()
        strengths = (
            gradients_at(modules, lambda ids=ids, token=token: net(ids).logits[0, -1, token])[0][0].abs().mean(1)
        )
        six = gradients_at(modules, lambda ids=ids: net(ids).logits[0, -1, 2237])[1][0].sum(0)
        area = text_curve(
            ids, strengths, [True] * 99, 11, lambda x, token=token: net(x).logits[0, -1].softmax(0)[token]
        )
        rows.append((reference.gini(strengths), area, six))
    sparseness, deletion, gradients = zip(*rows, strict=True)
    return net, tokenizer, (sparseness, deletion, torch.stack(gradients))


@pytest.mark.filterwarnings("ignore:Concept 'numbers' has too few")
@pytest.mark.parametrize(("side", "raw"), [("left", True), ("right", False)])
def test_the_next_token_of_distilgpt2(side, raw):
    net, tokenizer, wanted = gpt()
    tokenizer.padding_side = side
    data = DataLoader([TEXTS if raw else dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))], batch_size=None)
    forward, options = em.NextToken(em.Tokenized(tokenizer)), {"at": "transformer.wte", "targets": {"six": 2237}}
    check_everywhere(net, forward, data, "transformer.h.3", CONCEPTS, NEGATIVES, wanted, baseline=11, **options)


def test_words_are_removed_whole():
    net, tokenizer, _ = gpt()
    seen, texts = [], ["Antidisestablishmentarianism is", "Go unquestioningly"]
    with net.transformer.wte.register_forward_pre_hook(lambda _, args: seen.extend(args[0].tolist())):
        metric, forward = em.Deletion(steps=2, baseline=11, segments="word_ids"), em.NextToken(em.Tokenized(tokenizer))
        em.evaluate(net, texts, metric, layer="transformer.wte", target="prediction", forward=forward, controls=False)
    *word, last = tokenizer(texts[0])["input_ids"]
    assert len(word) > 2
    changed = [row for row in seen if 11 in row and (row[0] == word[0] or row[-1] == last)]
    assert changed
    assert all(row in ([11] * len(word) + [last], [*word, 11]) for row in changed)


def test_padding_that_would_be_misread_is_refused():
    gpt2, tokenizer, _ = gpt()
    pair, call = (
        tuple(tokenizer(TEXTS, padding=True, return_tensors="pt").values()),
        lambda net, x: net(x[0], attention_mask=x[1]),
    )
    for adapter in (em.NextToken(call), em.TokenClassification(1, forward=call)):
        with pytest.raises(ValueError, match="named 'attention_mask'"):
            em.explain(gpt2, pair, layer="transformer.wte", forward=adapter)
    with pytest.raises(ValueError, match="goes inside"):
        em.Tokenized(tokenizer, em.NextToken())
    with pytest.raises(TypeError, match=r"Tokenized\(tokenizer\)"):
        em.explain(gpt2, TEXTS, layer="transformer.wte")


@pytest.mark.filterwarnings("ignore:Concept 'numbers' has too few")
def test_texts_in_any_form_score_as_strings_do():
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    net = BertForSequenceClassification(
        BertConfig(
            hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, initializer_range=0.4
        )
    )
    forward, labels = em.Tokenized(tokenizer), torch.tensor([0, 1, 1, 0])

    def scores(data):
        table = em.evaluate(net, data, em.Deletion(steps=2, baseline=103), layer="bert.embeddings", forward=forward)
        study = em.run_tcav(net, "bert.embeddings", CONCEPTS, NEGATIVES, data, targets=1, pool="mean", forward=forward)
        return [*table.scores["saliency"]["deletion"].tolist(), study.rows[0].effect]

    def encoded(*columns):
        return [{**tokenizer(*columns, padding=True, return_tensors="pt"), "labels": labels}]

    wanted = scores((TEXTS, labels))
    assert (
        scores([{"sentence": TEXTS, "idx": torch.arange(4), "label": labels}])
        == close(wanted)
        == scores(encoded(TEXTS))
    )
    assert scores([{"a": TEXTS, "b": TEXTS[::-1], "label": labels}]) == close(scores(encoded(TEXTS, TEXTS[::-1])))
