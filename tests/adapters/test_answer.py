"""A whole answer's log-probability, against plain autograd on each sample alone."""

import logging

import datasets
import pytest
import torch
from torch.utils.data import DataLoader
from transformers import (
    BertConfig,
    BertForMaskedLM,
    LlamaConfig,
    LlamaForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
)

import explainmetrics as em
from explainmetrics import functional as fn
from explainmetrics.callbacks import AttributionCallback, TCAVCallback
from tests.support import reference
from tests.support.adapters import gradients_at
from tests.support.texts import SIZES, TEXTS, chat_tokenizer, t5_tokenizer
from tests.support.trainers import Wrapped, close, validate

ANSWERS = [" the cat", " far away on a mat", " a dog ran", " where"]
DATA = {"prompt": TEXTS, "answer": ANSWERS}
QUIET = {"controls": False, "progress": False}


class Case:
    def __init__(self, kind):
        self.is_causal = kind == "causal"
        self.tokenizer = tokenizer = chat_tokenizer() if self.is_causal else t5_tokenizer()
        ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
        if self.is_causal:
            self.net = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **ids, **SIZES)).eval()
        else:
            sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 2, "num_heads": 2}
            config = T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **ids, **sizes)
            self.net = T5ForConditionalGeneration(config).eval()
        self.layer, self.block = ("model.embed_tokens", "model.layers.0") if self.is_causal else T5_LAYERS
        self.forward, self.blank = em.Answer(tokenizer, max_new_tokens=4), tokenizer.convert_tokens_to_ids("_")

    def log_probability(self, prompt, answer):
        if not self.is_causal:
            return -len(answer) * self.net(torch.tensor([prompt]), labels=torch.tensor([answer])).loss
        labels = torch.tensor([[-100] * len(prompt) + answer])
        return -len(answer) * self.net(torch.tensor([prompt + answer]), labels=labels).loss

    def samples(self):
        """Each one's ids, and how many of the prompt's are words."""
        for prompt, answer in zip(*(self.tokenizer(x)["input_ids"] for x in (TEXTS, ANSWERS)), strict=True):
            yield prompt, answer, len(prompt) - (not self.is_causal)

    def gradients(self, layer):
        for prompt, answer, words in self.samples():
            module = self.net.get_submodule(layer)
            yield gradients_at([module], lambda x=prompt, y=answer: self.log_probability(x, y))[0][0, :words]

    def expected(self):
        """Sparseness, and the fall without the whole prompt."""
        falls = [
            self.log_probability(prompt, answer) - self.log_probability([self.blank] * words + prompt[words:], answer)
            for prompt, answer, words in self.samples()
        ]
        return [reference.gini(x.abs().mean(1)) for x in self.gradients(self.layer)], [x.item() for x in falls]


T5_LAYERS = "encoder.embed_tokens", "encoder.block.0.layer.1"


@pytest.fixture(params=["causal", "encoder-decoder"])
def case(request):
    return Case(request.param)


def metrics():
    return {"sparseness": em.Sparseness(), "fall": em.Comprehensiveness(steps=1)}


@pytest.mark.parametrize("batch_size", [None, 1, 3])
def test_only_the_prompt_is_scored_and_removed(case, batch_size):
    options = {"layer": case.layer, "forward": case.forward, "batch_size": batch_size}
    result = em.evaluate(case.net, DATA, metrics(), **options, progress=False)
    for name, wanted in zip(metrics(), case.expected(), strict=True):
        assert result.scores["saliency"][name].tolist() == close(wanted, 1e-4)
    maps = em.explain(case.net, DATA, **options)
    alone = fn.comprehensiveness(case.net, maps, DATA, steps=1, forward=case.forward, batch_size=batch_size)
    assert float(alone) == close(result.means()["saliency/fall"], 1e-4)


@pytest.mark.filterwarnings("ignore:Concept")
def test_a_study_and_the_callbacks(case):
    examples, options = ({"cats": ["a cat", "the cats", "a cat sat"]}, ["a dog", "who", "far away"]), {"pool": "mean"}
    report = em.run_tcav(case.net, case.block, *examples, DATA, forward=case.forward, progress=False, **options)
    sums = torch.stack([x.sum(0) for x in case.gradients(case.block)])
    along = sums @ report.cavs[case.block].vectors[0]
    fixed = em.run_tcav(case.net, case.block, None, None, DATA, cavs=report.cavs, forward=case.forward, **options)
    assert (fixed.rows[0].score, fixed.rows[0].magnitude) == close(
        ((along > 0).sum().item() / 4, along.mean().item()), 1e-4
    )

    forward = em.Answer(case.tokenizer, lambda module, inputs: module.net(**inputs))
    callbacks = [
        AttributionCallback(metrics(), layer=f"net.{case.layer}", forward=forward),
        TCAVCallback(f"net.{case.block}", *examples, forward=forward, **options),
    ]
    logged = validate(callbacks, Wrapped(case.net), DataLoader(datasets.Dataset.from_dict(DATA), 3))
    wanted = [sum(x) / 4 for x in case.expected()]
    assert list(logged.values())[:3] == close([*wanted, report.rows[0].score], 1e-4)


def test_greedy_answers_ignore_the_configs_minimum_length_without_a_warning(case, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    config = case.net.generation_config
    config.eos_token_id = list(range(case.net.config.vocab_size))  # so that every answer ends at once
    wanted = case.forward(case.net, TEXTS)
    config.min_length, config.min_new_tokens = 30, 3
    assert torch.equal(case.forward(case.net, TEXTS), wanted)
    assert "min_length" not in caplog.text


def test_without_answers_it_takes_the_greedy_ones(case):
    wanted = []
    for prompt, *_ in case.samples():
        written = case.net.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)[0].tolist()
        answer = written[len(prompt) if case.is_causal else 1 :]
        has_end = case.is_causal and len(answer) > 1 and answer[-1] == case.tokenizer.eos_token_id
        wanted.append(case.log_probability(prompt, answer[:-1] if has_end else answer).item())
    case.net.generation_config.no_repeat_ngram_size = 1
    assert case.forward(case.net, TEXTS)[:, 0].tolist() == close(wanted, 1e-4)


@pytest.mark.parametrize("form", ["messages", "rendered"])
def test_a_templates_own_words_are_no_features(form):
    case = Case("causal")
    chats = [[{"role": "user", "content": "A user ran."}], [{"role": x, "content": x} for x in ("system", "user")]]
    chats.append([{"role": role, "content": "cat"} for role in ("user", "assistant", "user")])
    prompts = chats if form == "messages" else case.tokenizer.apply_chat_template(chats, tokenize=False)
    data = {"prompt": prompts, "answer": ["a cat"] * 3}
    words = em.explain_words(case.net, data, "occlusion", forward=case.forward)
    assert [[word.text for word in text] for text in words] == [
        ["A", "user", "ran", "."],
        ["system", "user"],
        ["cat"] * 3,
    ]
    options = {"layer": case.layer, "forward": case.forward}
    maps = em.explain(case.net, data, **options)
    assert maps.any(2).sum(1).tolist() == [4, 2, 3]
    result = em.evaluate(case.net, data, em.Sparseness(), {"given": maps, "own": "saliency"}, batch_size=1, **options)
    assert result.rows[0].mean == close(result.rows[1].mean)
    ids, answer = case.tokenizer.apply_chat_template(chats[0])["input_ids"], case.tokenizer("a cat")["input_ids"]
    fall = case.log_probability(ids, answer) - case.log_probability([*ids[:8], case.blank, *ids[9:]], answer)
    assert words[0][1].value == close(fall.item(), 1e-4)


def test_a_context_narrows_the_features_and_anchors_the_spans(case):
    data = {"prompt": ["Who ran? The cats ran far. Who?"], "context": ["The cats ran far."], "answer": [" cats"]}
    (words,) = em.explain_words(case.net, data, layer=case.layer, forward=case.forward)
    assert [word.text for word in words] == ["The", "cats", "ran", "far", "."]
    options = {"layer": case.layer, "forward": case.forward, **QUIET}
    result = em.evaluate(case.net, {**data, "regions": [[(4, 8)]]}, em.RelevanceMassAccuracy(), **options)
    assert result.rows[0].mean == close(words[1].value / sum(word.value for word in words))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"prompt": TEXTS, "answers": ANSWERS}, "'answers' may be it"),
        ({"prompt": TEXTS, "label": ANSWERS}, "follows no labels"),
        (datasets.Dataset.from_dict({"prompt": TEXTS, "answers": [[x] for x in ANSWERS]}), "'answers' may be it"),
        ({"question": TEXTS}, "under 'prompt'"),
        ({**DATA, "context": ["a zebra"] * 4}, "exactly once"),
        ({"prompt": TEXTS, "answer": [""] * 4}, "answer is empty"),
        ({"prompt": ["a " * 3000], "answer": ["a"]}, "cuts nothing"),
    ],
)
def test_what_would_be_misread_is_refused(data, message):
    case = Case("causal")
    with pytest.raises(ValueError, match=message):
        em.evaluate(case.net, data, em.Sparseness(), layer=case.layer, forward=case.forward, **QUIET)


def test_a_model_that_sees_its_answer_is_refused():
    tokenizer = chat_tokenizer()
    net = BertForMaskedLM(BertConfig(vocab_size=len(tokenizer), **SIZES))
    with pytest.raises(ValueError, match="not causal"):
        em.explain(
            net, {"prompt": TEXTS, "answer": [" far away on a mat"] * 4}, "occlusion", forward=em.Answer(tokenizer)
        )


@pytest.mark.parametrize("kind", ["causal", "seq2seq"])
def test_an_edit_of_the_answer_is_followed_and_one_of_only_the_context_is_refused(kind):
    case = Case(kind)

    def swap(entries):
        return {key: [text.replace("cat", "dog") for text in texts] for key, texts in entries.items()}

    wanted = case.forward(case.net, swap(DATA)) - case.forward(case.net, DATA)
    found = fn.edit_effect(case.net, swap, DATA, forward=case.forward, reduction="none")
    torch.testing.assert_close(found, wanted[:, 0], atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="edit the prompt"):
        fn.edit_effect(case.net, lambda x: x | {"context": ["a"] * 4}, DATA | {"context": TEXTS}, forward=case.forward)
