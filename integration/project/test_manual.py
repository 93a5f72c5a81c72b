"""Every Python snippet and every example runs. A page's snippets run in order and share their names."""

import re
from pathlib import Path

import adversarial_training
import compare_explainers
import matplotlib.pyplot as plt
import noisy_captions
import pytest
import torch

from tests.support.processes import ROOT, run_python

SNIPPET = re.compile(r"```python\n(.*?)```", re.S)
PAGES = {page.stem: SNIPPET.findall(page.read_text("utf-8")) for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    """On a machine with several GPUs, a default Trainer would start pytest again for each."""
    monkeypatch.setattr("lightning.pytorch.accelerators.CUDAAccelerator.is_available", staticmethod(lambda: False))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.mark.parametrize("page", sorted(name for name, snippets in PAGES.items() if snippets))
def test_snippets(page):
    names = {"__name__": "snippet"}
    for number, snippet in enumerate(PAGES[page]):
        exec(compile(snippet, f"{page}.md, snippet {number + 1}", "exec"), names)
    plt.close("all")
    assert len(names) > 2


def test_the_demo_finds_its_shortcut():
    output = run_python([ROOT / "docs/examples/quickstart.py"])
    found = re.findall(r"features +(\w+) +(mark \d|control) +(\S+) .* (yes|no) *$", output, re.M)
    assert {
        (target, concept) for target, concept, score, verdict in found if verdict == "yes" and float(score) > 0.5
    } == {("three", "mark 3"), ("seven", "mark 7")}
    header = Path("lightning_logs/version_0/metrics.csv").read_text().splitlines()[0].split(",")
    assert {"val/sparseness", "val/tcav/features/three/mark 3"} < set(header)


def test_the_distributed_example_counts_each_sample_once():
    assert "297 of 297 samples" in run_python([ROOT / "docs/examples/two_processes.py"])


def test_adversarial_training_gives_sparser_attributions():
    natural, robust = (adversarial_training.measure(radius, seed=0)[0] for radius in (0, 0.2))
    assert robust > natural + 0.02


@pytest.mark.parametrize("example", [adversarial_training, noisy_captions])
def test_the_papers_examples_draw_their_figures(example, monkeypatch):
    monkeypatch.setattr(example, "SEEDS", 1)
    monkeypatch.setattr(example, "EPOCHS", 1)
    monkeypatch.setattr("logging.disable", lambda level: None)
    example.main()
    plt.close("all")
    assert torch.tensor(plt.imread(f"{example.__name__}.png")).std() > 0.05


def test_the_comparison_of_explainers_shows_up_the_controls():
    means = {(row.explainer, row.metric): row.mean for row in compare_explainers.main(count=4).rows}
    plt.close("all")
    assert means["input_x_gradient", "relevance gain"] > means["random", "relevance gain"] + 0.1
    assert means["edges", "likeness under random weights"] == pytest.approx(1)
    assert abs(means["saliency", "likeness under random weights"]) < 0.3
    assert torch.tensor(plt.imread("explainers.png")).std() > 0.05
