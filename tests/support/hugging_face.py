"""A small BERT with LoRA, texts of different lengths in a `datasets.Dataset`, and a Trainer around them."""

import datasets
import torch
from peft import LoraConfig, get_peft_model
from transformers import BertConfig, BertForSequenceClassification, BertTokenizer, Trainer, TrainingArguments

import explainmetrics as em
from explainmetrics.huggingface import AttributionCallback, SparsenessCallback, TCAVCallback

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnop"]
TOKENIZER = BertTokenizer({word: number for number, word in enumerate(WORDS)})
TEXTS = [" ".join(WORDS[5 + (row * 7 + place * place) % 16] for place in range(3 + row % 6)) for row in range(45)]
LABELS = [row % 2 for row in range(21)]
LAYER, BLOCK = "bert.embeddings", "bert.encoder.layer.0"
STUDY = {"targets": [0, 1], "pool": "mean", "num_runs": 3}


def encoded(texts, **options):
    return dict(TOKENIZER(texts, padding=True, return_tensors="pt", **options))


def dataset(*, marked=True):
    rows = TOKENIZER(TEXTS[:21], return_special_tokens_mask=marked)
    return datasets.Dataset.from_dict({**rows, "label": LABELS, "text": TEXTS[:21]})


def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    net = BertForSequenceClassification(BertConfig(vocab_size=len(WORDS), initializer_range=0.3, **sizes))
    return get_peft_model(net, LoraConfig(task_type="SEQ_CLS", r=2, lora_dropout=0.1))


def trainer(*, data=None, how=None, **options):
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "save_strategy": "no"}
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "num_train_epochs": 2}
    args = TrainingArguments("run", learning_rate=0.02, eval_strategy="epoch", **{**quiet, **sizes, **options})
    data = dataset() if data is None else data
    return Trainer(model(), args, train_dataset=dataset(), eval_dataset=data, **how or {"processing_class": TOKENIZER})


def attach(run):
    return [
        SparsenessCallback(layer=LAYER).attach(run),
        AttributionCallback({"sufficiency": em.Sufficiency()}, "input_x_gradient", layer=LAYER).attach(run),
        TCAVCallback(BLOCK, {"late": encoded(TEXTS[21:33])}, encoded(TEXTS[33:]), **STUDY).attach(run),
    ]


def expected(net):
    """In one process and one batch."""
    data = encoded(TEXTS[:21], return_special_tokens_mask=True), torch.tensor(LABELS)
    bare = {"layer": LAYER, "controls": False, "progress": False}
    report = em.run_tcav(
        net, BLOCK, {"late": encoded(TEXTS[21:33])}, encoded(TEXTS[33:]), data, progress=False, **STUDY
    )
    return {
        "eval_sparseness": em.evaluate(net, data, em.Sparseness(), **bare).rows[0].mean,
        "eval_sufficiency": em.evaluate(net, data, em.Sufficiency(), "input_x_gradient", **bare).rows[0].mean,
        **{f"eval_tcav/{BLOCK}/{row.target}/late": row.score for row in report.rows},
    }
