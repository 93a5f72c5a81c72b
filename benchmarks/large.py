"""Many rows, many columns and a large language model, each against its bare passes. It runs on one thread."""

from functools import partial

import numpy as np
import pandas as pd
import torch
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import explainmetrics as em
from benchmarks.cheap_passes import BARE, forwards
from benchmarks.harness import one_thread, race
from tests.support.texts import WORDS, chat_tokenizer


def boosted_pipeline(device):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(20_000, 10)), columns=list("abcdefghij"))
    frame = frame.assign(city=generator.choice(["Bern", "Oslo", "Rome"], len(frame)))
    labels = frame.a + (frame.city == "Oslo") + generator.normal(size=len(frame)) > 0.5
    encoder = make_column_transformer((OneHotEncoder(), ["city"]), remainder="passthrough")
    model = make_pipeline(encoder, HistGradientBoostingClassifier(early_stopping=False)).fit(frame, labels)

    def edit(rows):
        return rows.assign(a=rows.a + 1)

    ours = partial(em.evaluate, model, (frame, labels), em.EditEffect(edit), **BARE)
    floor = {"two calls": lambda: (model.predict_proba(frame), model.predict_proba(edit(frame)))}
    race("EditEffect, a boosted pipeline, 20,000 rows", ours, floor, device, 3)


def wide_lime(device, columns):
    model = nn.Sequential(nn.Linear(columns, 64), nn.ReLU(), nn.Linear(64, 3)).to(device)
    x, draws = torch.randn(64, columns, device=device), np.random.default_rng(0).random((4 * columns, columns + 64))

    def floor():
        forwards(model, [x.repeat(8, 1)] * (columns // 2))
        np.linalg.lstsq(draws[:, :columns], draws[:, columns:])

    ours = partial(em.explain, model, x, "lime")
    race(f"lime, 64 rows of {columns:,} columns", ours, {"its passes and one fit": floor}, device, 3)


def language_model(device, count):
    """It has SmolLM2-135M's shape, and random weights."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
    config = LlamaConfig(vocab_size=49_152, num_key_value_heads=3, tie_word_embeddings=True, **sizes)
    model, tokenizer = LlamaForCausalLM(config).to(device).eval(), chat_tokenizer()
    prompts = [" ".join(np.random.default_rng(row).choice(WORDS[3:-1], 20)) for row in range(count)]
    ids = tokenizer([x + " the" for x in prompts], return_tensors="pt")["input_ids"].to(device)
    data = {"prompt": prompts, "answer": [" the cat"] * count}
    ours = partial(em.explain_words, model, data, "occlusion", forward=em.Answer(tokenizer))
    floor = {"its rows in one pass": partial(forwards, partial(model, logits_to_keep=2), [ids.repeat(21, 1)])}
    race(f"Answer, occlusion by word, 135M weights, {count} prompts", ours, floor, device, 1)


@one_thread()
def main(device):
    boosted_pipeline(device)
    for columns in (100, 1000):
        wide_lime(device, columns)
    for count in (2, 8):
        language_model(device, count)
