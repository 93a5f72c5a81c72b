import io
import sys
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from matplotlib.colors import to_hex

import explainmetrics as em
from explainmetrics.functional import lorenz_curve
from explainmetrics.plots.canvas import BLUE, GREY
from tests.support.metric_cases import CASES, CAVS, INPUTS, LABELS, MAPS, MODEL

NAMES = ["$5 or $10 \\bad{", "полосатый", "縞模様", "_hidden", "a very long name " * 20, "x" * 300]
ROW = em.TCAVRow("layer", "cat", "", 0.8, 0.1, 1.0, 0.9, 1.0, 0.001, 0.01, True, 10)

# Without a font for a script, matplotlib warns and draws boxes. A collapsed layout is a failure.
pytestmark = pytest.mark.filterwarnings("ignore:Glyph", "error:constrained_layout")


def drawn(plot):
    figure, ax = plot
    figure.savefig(io.BytesIO())
    plt.close(figure)
    return ax


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_value_and_a_history(case):
    metric = case.make()
    history = [metric(*case.rows(rows)) for rows in (slice(5), slice(5, 9), slice(9, None))]
    ax = drawn(metric.plot())
    shown = ax.lines[0].get_ydata() if case.per_sample else [bar.get_width() for bar in ax.patches]
    np.testing.assert_allclose(np.ravel(shown), metric.compute().reshape(-1))
    np.testing.assert_allclose(drawn(metric.plot(history)).lines[0].get_ydata(), [x.reshape(-1)[0] for x in history])


def test_bars_grey_what_is_not_significant():
    rows = [replace(ROW, concept=name, significant=i % 2 == 0, score=i / 5) for i, name in enumerate(NAMES)]
    ax = drawn(em.TCAVReport(rows).plot())
    assert [(bar.get_width(), to_hex(bar.get_facecolor())) for bar in ax.patches] == [
        (i / 5, GREY if i % 2 else BLUE) for i in range(6)
    ]
    assert [label.get_text() for label in ax.get_yticklabels()[:4]] == NAMES[:4]
    assert list(ax.lines[-1].get_xdata()) == [0.5, 0.5]


@pytest.mark.parametrize("kind", ["bars", "heatmap"])
def test_any_names_and_missing_scores(kind):
    rows = [replace(ROW, target=target, concept=name) for target in NAMES for name in NAMES]
    rows[1] = replace(rows[1], score=np.nan, score_std=np.nan, p_adjusted=np.nan, significant=False)
    assert {"no score", "none"} & {text.get_text() for text in drawn(em.TCAVReport(rows).plot(kind)).texts}


def test_per_class_scores_are_a_heat_map():
    metric = em.TCAVScore(MODEL, em.CAVs(CAVS, torch.zeros(6), torch.ones(6), NAMES), num_classes=3)
    scores = metric(INPUTS, LABELS)
    np.testing.assert_allclose(drawn(metric.plot()).images[0].get_array(), scores)
    named = em.TCAVScore(MODEL, em.CAVs(CAVS, torch.zeros(6), torch.ones(6), NAMES))
    assert len(drawn(named.plot([named(INPUTS)] * 2)).get_legend().get_texts()) == 6


def test_curves():
    ax = drawn(em.Sparseness().plot_lorenz(MAPS))
    np.testing.assert_allclose(ax.lines[0].get_ydata(), lorenz_curve(MAPS).mean(0), atol=1e-6)
    metrics, (_, shared) = [em.Deletion(MODEL), em.Insertion(MODEL)], plt.subplots()
    for metric in metrics:
        metric.update(MAPS, INPUTS, LABELS)
        plot = metric.plot_curve(ax=shared)
    np.testing.assert_allclose([line.get_ydata() for line in drawn(plot).lines], [m.curve() for m in metrics])


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ModuleNotFoundError, match="pip install matplotlib"):
        em.Sparseness().plot(torch.tensor(0.5))


def test_layers_with_other_concepts_share_a_heat_map():
    rows = [replace(ROW, layer="1", concept="a", score=0.1), replace(ROW, layer="2", concept="b", score=0.9)]
    shown = drawn(em.TCAVReport(rows).plot("heatmap")).images[0].get_array().filled(-1)
    assert shown.tolist() == [[0.1, -1], [-1, 0.9]]
