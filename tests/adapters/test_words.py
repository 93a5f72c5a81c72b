import pytest
import torch
from tokenizers import decoders
from transformers import BertConfig, BertForSequenceClassification

import explainmetrics as em
from explainmetrics import functional as fn
from explainmetrics.data.rationales import read_rationales
from tests.support.texts import SIZES, TEXTS, roberta_tokenizer


def classifier(tokenizer):
    return BertForSequenceClassification(BertConfig(vocab_size=len(tokenizer), pad_token_id=1, **SIZES)).eval()


@pytest.mark.parametrize("columns", [[TEXTS], [TEXTS, TEXTS[::-1]]])
def test_tokenized_batches_have_the_words_of_their_texts(columns):
    tokenizer, labels = roberta_tokenizer(), torch.ones(4).long()
    tokenizer.backend_tokenizer.decoder = decoders.WordPiece()
    model, metric = classifier(tokenizer), {"m": em.Comprehensiveness(segments="word_ids")}
    options = {"layer": "bert.embeddings", "controls": False, "progress": False}
    raw = dict(zip("ab", columns, strict=False))
    wanted = em.evaluate(model, (raw, labels), metric, forward=em.Tokenized(tokenizer), **options)
    batch = dict(tokenizer(*columns, padding=True, return_tensors="pt"))
    torch.testing.assert_close(
        em.evaluate(model, (batch, labels), metric, tokenizer=tokenizer, **options).scores, wanted.scores
    )
    with pytest.raises(ValueError, match="Pass the `tokenizer`"):
        em.evaluate(model, (batch, labels), metric, **options)


@pytest.mark.parametrize(
    ("text", "phrase", "spans"),
    [
        ("很好,这部电影很好看", "很好", [(0, 2), (7, 9)]),
        ("いい、とてもいいです", "いい", [(0, 2), (6, 8)]),
        ("用GPU和GPUs", "GPU", [(1, 4)]),
        ("café cafés", "café", [(0, 4)]),
    ],
)
def test_a_phrase_marks_all_its_occurrences_in_scripts_without_spaces(text, phrase, spans):
    assert read_rationales([[phrase]])[0].spans(text) == spans


def test_an_edit_that_truncation_takes_away_is_refused():
    tokenizer = roberta_tokenizer()
    tokenizer.model_max_length = 6
    with (
        pytest.raises(ValueError, match="beyond the tokenizer's 6 tokens"),
        pytest.warns(UserWarning, match="6 tokens"),
    ):
        fn.edit_effect(classifier(tokenizer), lambda x: [f"{t} cat" for t in x], TEXTS, forward=em.Tokenized(tokenizer))
