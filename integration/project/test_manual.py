"""Every Python snippet and every example runs. A page's snippets run in order and share their names."""

import re

import adversarial_training
import compare_explainers
import matplotlib.pyplot as plt
import noisy_captions
import pandas
import pytest
import torch

import explainmetrics as em
from explainmetrics import callbacks
from tests.support.manual import check_page, snippets_of
from tests.support.processes import ROOT, run_forked, run_python

ELSEWHERE = ("README.md", "docs/how-to/frameworks.md")  # below, and by `tox -e frameworks`
PAGES = [page.relative_to(ROOT).as_posix() for page in sorted(ROOT.glob("docs/**/*.md"))]


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    """On a machine with several GPUs, a default Trainer would start pytest again for each."""
    monkeypatch.setattr("lightning.pytorch.accelerators.CUDAAccelerator.is_available", staticmethod(lambda: False))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.mark.parametrize("page", [page for page in PAGES if snippets_of(page) and page not in ELSEWHERE])
def test_snippets(page):
    check_page(page)


def test_every_public_name_is_in_the_api_reference():
    listed = re.findall(r"^.. auto\w+:: (\w+)", "".join(x.read_text("utf-8") for x in ROOT.glob("docs/api/*.md")), re.M)
    assert set(listed) == {name for module in (em, em.functional, callbacks) for name in module.__all__}


def test_the_demo_finds_its_shortcut():
    output = run_forked(ROOT / "docs/examples/quickstart.py")
    assert re.findall(r"three +(mark 3|control) .*\] +(\D+?) +\d", output) == [
        ("mark 3", "specific"),
        ("control", "not significant"),
    ]
    logged = pandas.read_csv("lightning_logs/version_0/metrics.csv")
    mark, control = (
        logged[f"val/tcav_effect/features/three/{name}"].dropna().to_numpy() for name in ("mark 3", "control")
    )
    assert max(*abs(mark[:5]), *abs(control)) < 0.4 < 2 < mark[-1]
    assert "val/sparseness" in logged


def test_the_readmes_example_stands_alone_and_shows_the_onset():
    check = "effects = [row['effect'] for row in tcav.history.to_dicts()]\nprint('effects', *effects)"
    output = run_python(["-I", "-c", f"{snippets_of('README.md')[0][0]}\n{check}"])
    bar, control = torch.tensor([float(x) for x in output.split("effects ")[-1].split()]).view(-1, 2).T
    assert max(*bar[:5].abs(), *control.abs()) < 0.4 < 0.8 < bar[-1]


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
