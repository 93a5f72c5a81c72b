"""The Hugging Face callbacks as guests in a run, and on the batches of its usual fine-tunes."""

import math

import datasets
import pytest
import torch
from torch import nn
from transformers import (
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

import explainmetrics as em
from explainmetrics.huggingface import AttributionCallback, SparsenessCallback, TCAVCallback
from tests.support import steps
from tests.support.hugging_face import BLOCK, LABELS, LAYER, TEXTS, TOKENIZER, attach, dataset, expected, trainer
from tests.support.texts import chat_tokenizer, t5_tokenizer
from tests.support.trainers import close, gini

ARGUMENTS = {"report_to": "none", "use_cpu": True, "disable_tqdm": True, "per_device_eval_batch_size": 3}


def history(run, key):
    return [entry[key] for entry in run.state.log_history if "eval_loss" in entry]


def failing_in(run, epoch):
    class Flaky(em.Sparseness):
        def compute(self):
            if run.state.epoch == epoch:
                raise OSError("the disk is gone")
            return super().compute()

    return {"flaky": Flaky()}


def test_a_wrong_set_up_raises_before_the_first_step():
    SparsenessCallback().attach(run := trainer())
    with pytest.raises(ValueError, match="layer"):
        run.train()
    assert run.state.global_step == 0


def test_a_late_failure_costs_its_own_value_and_no_patience():
    (plain := trainer(num_train_epochs=3)).train()
    stopping = {"callbacks": [EarlyStoppingCallback(1)], "processing_class": TOKENIZER}
    run = trainer(num_train_epochs=3, how=stopping, metric_for_best_model="flaky", save_strategy="epoch")
    AttributionCallback(failing_in(run, 2), layer=LAYER).attach(run)
    SparsenessCallback(layer=LAYER).attach(run)
    with pytest.warns(UserWarning, match="the disk is gone"):
        run.train()
    torch.testing.assert_close(run.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    right = history(run, "eval_sparseness")
    assert right[2] == close(expected(run.model)["eval_sparseness"], 1e-5)
    assert history(run, "eval_flaky") == close([right[0], math.nan, right[2]])


def test_strict_raises():
    AttributionCallback(failing_in(run := trainer(), 1), layer=LAYER, strict=True).attach(run)
    with pytest.raises(OSError, match="the disk is gone"):
        run.train()


def test_predict_is_not_measured_after_an_evaluation_loader_was_made():
    SparsenessCallback(layer=LAYER).attach(run := trainer())
    run.get_eval_dataloader()
    assert not any("sparseness" in key for key in run.predict(dataset().select(range(5))).metrics)


class Net(nn.Sequential):
    def forward(self, x, targets=None):
        logits = super().forward(x)
        return {"loss": None if targets is None else nn.functional.cross_entropy(logits, targets), "logits": logits}


@pytest.mark.parametrize("form", [list, datasets.Dataset.from_list])
def test_examples_get_the_data_collator(form):
    def rows(inputs):
        return form([{"x": x.tolist(), "targets": n % 3, "file": "a.png"} for n, x in enumerate(inputs)])

    def halving(samples):
        return {key: x / 2 if key == "x" else x for key, x in default_data_collator(samples).items()}

    net, arguments = steps.mlp(), TrainingArguments("run", label_names=["targets"], **ARGUMENTS)
    run = Trainer(Net(net), arguments, halving, eval_dataset=rows(steps.X))
    study = TCAVCallback("0.1", {"c": rows(steps.CONCEPT)}, rows(steps.NEGATIVES), targets=[1]).attach(run)
    run.evaluate()
    right = nn.functional.normalize((net[:2](steps.CONCEPT / 2) - net[:2](steps.NEGATIVES / 2)).mean(0), dim=0)
    torch.testing.assert_close(study.report.cavs["0.1"].vectors[0], right, atol=1e-5, rtol=0)


def test_the_trainers_label_names_are_labels():
    net, rows = steps.mlp(), [{"x": x, "targets": y} for x, y in zip(steps.X, steps.Y, strict=True)]
    run = Trainer(Net(net), TrainingArguments("run", label_names=["targets"], **ARGUMENTS), eval_dataset=rows)
    SparsenessCallback().attach(run)
    assert run.evaluate()["eval_sparseness"] == close(steps.saliency_gini(net))


@pytest.mark.parametrize("form", ["flags", "padded flags", "words", "stream"])
def test_regions_stay_with_their_own_text(form):
    words = [[text.split()[1]] for text in TEXTS[:21]]
    tokens = [["", *text.split(), ""] for text in TEXTS[:21]]
    flags = [[int(x in own) for x in row] for row, own in zip(tokens, words, strict=True)]
    regions = {"padded flags": [row + [0] * (12 - len(row)) for row in flags], "words": words}.get(form, flags)
    data = dataset().add_column("regions", regions)
    run = trainer(data=data.to_iterable_dataset() if form == "stream" else data)
    AttributionCallback({"mass": em.RelevanceMassAccuracy()}, layer=LAYER).attach(run)
    options = {"layer": LAYER, "forward": em.Tokenized(TOKENIZER), "controls": False, "progress": False}
    right = em.evaluate(run.model, (TEXTS[:21], LABELS, words), em.RelevanceMassAccuracy(), **options).rows[0].mean
    assert run.evaluate()["eval_mass"] == close(right, 1e-5)


PAIRS = [("the cat sat on", "a mat"), ("who ran", "the dog ran far"), ("where is the dog", "away"), ("a cat", "ran")]


def evaluated_sparseness(model, tokenizer, rows, layer, collator=None):
    collator = collator or DataCollatorForSeq2Seq(tokenizer, model)
    run = Trainer(model, TrainingArguments("run", **ARGUMENTS), collator, eval_dataset=rows)
    SparsenessCallback(layer=layer, forward=em.Answer(tokenizer)).attach(run)
    return run.evaluate()["eval_sparseness"]


def prompts_gini(model, row, length):
    """The Gini index over a prompt's tokens, of the gradient of the model's own loss on the answer."""
    embedded = model.get_input_embeddings()(torch.tensor([row["input_ids"]])).detach().requires_grad_()
    loss = model.eval()(inputs_embeds=embedded, labels=torch.tensor([row["labels"]])).loss
    return gini(torch.autograd.grad(loss, embedded)[0].abs().sum(2)[:, :length])


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_causal_fine_tune(side):
    tokenizer = chat_tokenizer()
    tokenizer.padding_side = side
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=len(tokenizer), n_embd=16, n_layer=2, n_head=2, initializer_range=0.3)
    )
    ids = [[tokenizer(text)["input_ids"] for text in pair] for pair in PAIRS]
    rows = [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for prompt, answer in ids]
    right = sum(prompts_gini(model, row, len(prompt)) for row, (prompt, _) in zip(rows, ids, strict=True)) / len(rows)
    no_prompt = {"input_ids": ids[1][1], "labels": ids[1][1]}
    cut_off = {"input_ids": ids[0][0], "labels": [-100] * len(ids[0][0])}
    assert evaluated_sparseness(model, tokenizer, [cut_off, no_prompt, *rows], "transformer.wte") == close(right, 1e-5)
    with pytest.raises(ValueError, match="packs several samples"):
        evaluated_sparseness(model, tokenizer, rows, "transformer.wte", DataCollatorWithFlattening())


def test_an_encoder_decoder_fine_tune():
    tokenizer = t5_tokenizer()
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **sizes))
    rows = [dict(tokenizer(prompt, text_target=answer)) for prompt, answer in PAIRS]
    right = sum(prompts_gini(model, row, -1) for row in rows) / len(rows)  # the closing token is no feature
    assert evaluated_sparseness(model, tokenizer, rows, "encoder.embed_tokens") == close(right, 1e-5)


def test_a_studys_history_goes_on_after_a_checkpoint():
    def trained(**resume):
        *_, study = attach(run := trainer(save_strategy="epoch"))
        run.train(**resume)
        return run, study.history.to_dicts()

    run, whole = trained()
    effects = history(run, f"eval_tcav_effect/{BLOCK}/0/late")
    assert [(row["epoch"], row["effect"]) for row in whole[::2]] == list(zip((1, 2), effects, strict=True))
    assert repr(trained(resume_from_checkpoint="run/checkpoint-6")[1]) == repr(whole)
