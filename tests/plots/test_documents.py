"""The LaTeX tables and the pages."""

import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import nn
from transformers import PreTrainedTokenizerFast

import explainmetrics as em
from explainmetrics.plots.pictures import overlaid
from tests.support.results import CNN, IMAGES, METRICS, MLP, OTHER, X, Y, evaluate

HOSTILE = r"[<script>x</script>] {{7*7}} 50% & $a_b^c$ \input{x} #~ é ß α 猫"  # noqa: RUF001


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def results():
    """One of each kind, with hostile names wherever a user has a say."""
    metrics = {
        HOSTILE: em.Deletion(steps=2),
        **METRICS,
        "a": em.Complexity(),
        "faithfulness_correlation": em.Infidelity(),
    }
    options = {"metrics": metrics, "explainers": {HOSTILE: "saliency", "*": "input_x_gradient"}}
    table = evaluate(**options, column_names=[HOSTILE] * 6, class_names=[HOSTILE, "b", "c"])
    concepts = {HOSTILE: IMAGES[:12] ** 2}
    return {
        "table": table,
        "slices": table.by("label"),
        "comparison": table.against(evaluate(OTHER, **options)),
        "study": em.run_tcav(CNN, "1", concepts, IMAGES[12:], (IMAGES, Y), targets=[0], impact=True, progress=False),
        "discovery": em.discover_concepts(CNN, "1", (IMAGES, Y), target=0, n_concepts=2, progress=False),
    }


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("preamble", ["", r"\usepackage{booktabs}"])
def test_every_table_compiles(results, preamble):
    letters = "".join(map(chr, [*range(1, 0x250), *range(0x370, 0x3D0), 0x2014, 0x1F600]))
    tables = [result.to_latex(caption=HOSTILE, label=f"tab:{name}") for name, result in results.items()]
    body = "\n\\clearpage\n".join([*tables, evaluate().to_latex(caption=letters)])
    Path("x.tex").write_text(rf"\documentclass{{article}}{preamble}\begin{{document}}{body}\end{{document}}", "utf-8")
    done = subprocess.run(["pdflatex", "-halt-on-error", "-no-shell-escape", "x.tex"], capture_output=True, timeout=100)
    assert done.returncode == 0, done.stdout.decode(errors="replace")[-600:]


def test_the_best_is_bold_in_each_direction():
    facts = {name: em.MetricFacts(better, None, None, False) for name, better in {"up": True, "down": False}.items()}
    scores = {
        name: dict.fromkeys(facts, torch.tensor([x - 0.1, x, x + 0.1])) for name, x in {"a_1": 0.2, "b": 0.7}.items()
    }
    latex = em.Evaluation(scores, torch.ones(3, dtype=torch.bool), facts, 0.05).to_latex()
    assert r"up~$\uparrow$ & down~$\downarrow$" in latex
    assert r"a\_1 & 0.200 & \textbf{0.200}" in latex
    assert r"b & \textbf{0.700} & 0.700" in latex
    assert "[0.452, 0.948]" in latex  # 0.7 and 4.303 standard errors of 0.0577


def test_pages_keep_names_as_text_and_need_no_other_file(results):
    for name, result in results.items():
        whole = [] if name == "slices" else [result.to_html("page.html", title=HOSTILE)]
        assert all(text == Path("page.html").read_text("utf-8") for text in whole)
        for text in (*whole, result._repr_html_()):
            page = Page(text)
            assert not {"script", "link"} & set(page.tags)
            assert all(source.startswith("data:image/") for source in page.sources)
            assert HOSTILE in page.text or (name == "discovery" and text not in whole)
    assert Page(results["study"].to_html()).tags.count("img") == 10
    assert Page(results["discovery"].to_html()).tags.count("img") == 12


def test_a_page_shows_the_true_extremes_with_their_columns_by_name():
    frame = pd.DataFrame(X.numpy(), columns=list("abcdef"))
    result = evaluate(MLP, (frame, Y), batch_size=7)
    text, maps = Page(result.to_html(by=Y > 0)).text, em.explain(MLP, X, "input_x_gradient", target=Y)
    order = result.scores["input_x_gradient"]["gain"].argsort().tolist()
    best, column = order[-1], int(maps[order[-1]].abs().argmax())
    gain = text[text.index("Examples of") :].split("\ngain\n")[1]
    assert list(map(int, re.findall(r"sample (\d+)", gain))) == order[:-4:-1] + order[:3]
    assert gain.split()[1:4] == ["abcdef"[column], "=", f"{X[best, column]:.4g}"]
    assert f"true: {Y[best]}\npredicted: {MLP(X[best]).argmax()}" in gain
    assert all(part in text for part in (em.RelevanceGain.asks, "By label", "By slice", "multiclass"))
    assert "Examples" not in Page(evaluate(examples=0).to_html()).text


def test_a_map_lies_where_it_belongs_on_a_large_image():
    model, images = nn.Sequential(nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()), torch.rand(2, 3, 200, 400)
    maps = torch.zeros(2, 1, 2, 4).index_put_((torch.arange(2), *torch.tensor([[0], [0], [3]])), torch.tensor(1.0))
    result = evaluate(model, (images, Y[:2]), em.Sparseness(), {"x": maps}, controls=False)
    pixels = overlaid(result.sample_records.examples["x"]["sparseness"][0].picture).astype(int)
    assert pixels.shape == (64, 128, 3)
    assert pixels[4, 120] @ np.array([1, 0, -1]) > 100  # orange
    assert pixels[:8, 112:, 1].std() > 3  # and the image shows through
    assert np.ptp(pixels[40:, :80], axis=-1).max() == 0


def test_texts_are_shown_as_whole_words():
    class Bag(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(6, 4, padding_idx=0), nn.Linear(4, 2)

        def forward(self, input_ids, **others):
            return self.head(self.embedding(input_ids).sum(1))

    pieces = Tokenizer(models.WordPiece({x: n for n, x in enumerate(["[PAD]", "[UNK]", "play", "##ing", "we", "<b>"])}))
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece()
    forward = em.Tokenized(PreTrainedTokenizerFast(tokenizer_object=pieces, pad_token="[PAD]"))
    maps = {"x": ([np.array([1.0, 1, 1, -4]), np.array([1.0, 1])], {"of": "class"})}
    data = ["we playing <b>", "we play"], Y[:2]
    result = evaluate(Bag(), data, em.Sparseness(), maps, forward=forward, layer="embedding")
    short, long = (example.picture for example in result.sample_records.examples["x"]["sparseness"])
    assert (short.sample, long.sample) == (["we", " play"], ["we", " playing", " <b>"])
    np.testing.assert_allclose(long.shares, [0.25, 0.5, -1], atol=0.01)
    assert "we playing <b>" in Page(result.to_html()).text
    assert not result.entries


@pytest.mark.parametrize(("layer", "kind"), [("embedding", "words"), ("grid", "image"), ("hidden", "series")])
def test_only_a_layer_of_tokens_is_drawn_over_the_words(layer, kind):
    class TextCNN(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.grid = nn.Embedding(9, 4), nn.Conv2d(1, 2, 2)
            self.hidden, self.head = nn.Linear(30, 6), nn.Linear(6, 3)

        def forward(self, ids):
            return self.head(self.hidden(self.grid(self.embedding(ids)[:, None]).flatten(1)))

    data = torch.arange(30).reshape(5, 6) % 9, Y[:5]
    result = evaluate(TextCNN(), data, em.Sparseness(), layer=layer, class_names={1: "dog", 0: "cat", 2: "emu"})
    assert {x.picture.kind for x in result.sample_records.examples["input_x_gradient"]["sparseness"]} == {kind}
    assert "sample 1, score" in (text := result.to_html())
    assert "true: dog" in text


def test_bold_marks_what_no_other_is_shown_to_beat():
    noise, facts = torch.tensor([1.0, -1] * 6), {"m": em.MetricFacts(True, None, None, False)}
    scores = {"best": {"m": 5.1 + noise}, "close": {"m": 5 - noise}, "beaten": {"m": 4 + noise}}
    latex = em.Evaluation(scores, torch.ones(12, dtype=torch.bool), facts, 0.05).to_latex()
    assert re.findall(r"(\w+) & \\textbf", latex) == ["best", "close"]


def test_a_direction_override_is_spelled_out():
    page = evaluate(column_names=["\u202ecol"] * 6).to_html()
    assert "\u202e" not in page
    assert "[U+202E]col" in page


def test_a_volume_is_shown_where_its_map_peaks_with_its_region():
    x, maps = torch.rand(2, 1, 9, 8, 8), torch.zeros(2, 1, 9, 8, 8)
    maps[:, :, 1, 2, 3] = 1
    model = nn.Sequential(nn.Conv3d(1, 3, 1), nn.AdaptiveAvgPool3d(1), nn.Flatten())
    result = evaluate(model, (x, Y[:2], maps[:, 0] > 0), em.PointingGame(), {"x": maps}, controls=False)
    picture = result.sample_records.examples["x"]["pointing_game"][0].picture
    assert np.argwhere(picture.levels).tolist() == np.argwhere(picture.region).tolist() == [[2, 3]]
    assert np.corrcoef(picture.sample[..., 0].ravel(), x[0, 0, 1].flatten())[0, 1] > 0.999
    assert "true region" in result.to_html()


def test_an_audit_names_the_models_and_states_the_finding_and_its_cost():
    labels, effect = (X[:, 0] + X[:, 1] > 0).long(), {"shift": em.EditEffect(lambda x: x + 3 * torch.eye(6)[0])}
    models = {"before": lambda x: 5 * (x[:, 0] + x[:, 1]), "after": lambda x: 5 * x[:, 1]}
    before, after = (evaluate(model, (X, labels), effect, target=0, task="binary") for model in models.values())
    text = Page(after.against(before, names=("after", "before")).to_html()).text
    change = (models["before"](X) + 15).sigmoid().mean() - models["before"](X).sigmoid().mean()
    assert f"by {100 * change:.1f} points in “before”, and 0.0 points in “after”. So it matters less to “after”" in text
    right = ((X[:, 1] > 0) == labels).float().mean()
    assert f"“before” is right on 100.0% of these 40 samples, and “after” on {right:.1%}. The loss of" in text
    row = int(before.scores["model"]["shift"].argmax())
    assert all(f"column 0 = {x:.4g}" in text for x in (X[row, 0], X[row, 0] + 3))


def test_an_image_and_its_edit_have_one_brightness():
    result = evaluate(CNN, (IMAGES, Y), {"dim": em.EditEffect(lambda x: x / 2)})
    picture = result.sample_records.examples["model"]["dim"][0].picture
    np.testing.assert_allclose(picture.edited, picture.sample / 2, atol=2)


def test_the_input_that_an_edit_changes_is_the_one_shown():
    data, edit = ({"table": X, "image": IMAGES}, Y), em.EditEffect(lambda x: {**x, "image": x["image"] / 2})
    result = evaluate(lambda table, image: MLP(table) + CNN(image), data, {"dim": edit})
    assert result.sample_records.examples["model"]["dim"][0].picture.kind == "image"


@pytest.mark.parametrize(("caption", "start"), [("Our CNN", "Our CNN. Mean"), ("Which wins? ", "Which wins? Mean")])
def test_a_caption_ends_before_our_sentences_begin(caption, start):
    assert rf"\caption{{{start}" in evaluate().to_latex(caption=caption)
