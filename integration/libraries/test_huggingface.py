"""The callbacks under the Hugging Face Trainer, in one process. Two are in ../distributed."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import DataCollatorWithPadding

import explainmetrics as em
from explainmetrics.huggingface import AttributionCallback, SparsenessCallback
from tests.support.hugging_face import LAYER, TOKENIZER, attach, dataset, expected, trainer
from tests.support.trainers import close


def test_training_is_bit_identical_and_the_values_reach_the_logs_and_pick_the_checkpoint():
    how = {"save_strategy": "epoch", "gradient_checkpointing": True}
    plain = trainer(**how)
    plain.train()
    run = trainer(metric_for_best_model="sparseness", **how)
    *_, study = attach(run)
    run.train()
    torch.testing.assert_close(run.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    logs, wanted = [entry for entry in run.state.log_history if "eval_loss" in entry], expected(run.model)
    assert {key: logs[-1][key] for key in wanted} == close(wanted, 1e-5)
    best = max(logs, key=lambda entry: entry["eval_sparseness"])
    assert run.state.best_model_checkpoint.endswith(f"-{best['step']}")
    assert [row.num_samples for row in study.report.rows] == [11, 10]


@pytest.mark.parametrize("source", ["the dropped column", "the tokenizer", "a list's entry"])
def test_special_tokens_are_known_from(source):
    def collate(rows):
        return DataCollatorWithPadding(TOKENIZER)(rows)

    data = dataset(marked=source != "the tokenizer")
    how = None if source == "the tokenizer" else {"data_collator": collate}
    run = trainer(data=list(data) if source == "a list's entry" else data, how=how)
    attach(run)
    assert run.evaluate()["eval_sufficiency"] == close(expected(run.model)["eval_sufficiency"], 1e-5)


def test_several_datasets_subsets_figures_and_skipped_epochs():
    run = trainer(data={"all": dataset(), "few": dataset().select(range(5))}, metric_for_best_model="all_sparseness")
    callback = SparsenessCallback(layer=LAYER, every_n_epochs=2, max_samples=9, log_figures=True).attach(run)
    run.train()
    first, second = (entry["eval_all_sparseness"] for entry in run.state.log_history if "eval_all_loss" in entry)
    assert math.isnan(first)
    assert 0 < second < 1
    assert int(callback.metrics["sparseness"].num_scored) == 5
    assert len(list(Path("run/figures").iterdir())) == 2
    assert not any("sparseness" in key for key in run.predict(dataset()).metrics)


def test_mistakes_are_told_at_once():
    with pytest.raises(TypeError, match=r"attach\(trainer\)"):
        trainer(how={"callbacks": [SparsenessCallback()]})
    run = trainer(metric_for_best_model="deletion")
    with pytest.warns(UserWarning, match="does not compare"), pytest.warns(UserWarning, match="greater_is_better"):
        AttributionCallback({"deletion": em.Deletion()}, layer=LAYER).attach(run)
    with pytest.raises(ValueError, match="eval_deletion"):
        SparsenessCallback(name="deletion").attach(run)


def test_only_this_module_needs_transformers_and_it_needs_no_lightning():
    code = "import sys, explainmetrics.huggingface; assert 'lightning' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
