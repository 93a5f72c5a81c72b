"""Concept examples in the forms that people keep them in."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from explainmetrics import Concept, concepts_from_labels, fit_cavs_from_labels, layer_activations, run_tcav
from explainmetrics.concepts.examples.sources import find_sources
from explainmetrics.concepts.fitting.sampling import Sampling, plan_fits
from tests.support.studies import CONCEPTS, NEGATIVES, NET, X, Y, assert_same, study

with torch.random.fork_rng([]):
    torch.manual_seed(0)
    CNN = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(4 * 4 * 6, 2))
    GREYS = {name: torch.randint(256, (12, 6, 8), dtype=torch.uint8).numpy() for name in ("dots", "stripes", "random")}
    IMAGES = torch.rand(10, 3, 6, 8)


def to_tensor(image):
    return torch.tensor(np.array(image)).permute(2, 0, 1) / 255


def image_study(concepts, negatives, **options):
    return run_tcav(CNN, "1", concepts, negatives, IMAGES, targets=[0, 1], progress=False, **options)


def clean(name):
    return torch.tensor(GREYS[name])[:, None].expand(-1, 3, -1, -1) / 255


def save(grey, path, kind):
    path.parent.mkdir(parents=True, exist_ok=True)
    image, exif = Image.fromarray(grey), Image.Exif()
    if kind == "turned":
        image, exif[0x0112] = image.transpose(Image.Transpose.ROTATE_90), 6
    elif kind == "16 bits":
        image = Image.fromarray(grey.astype(np.uint16) * 257)
    else:
        image = image.convert(kind)
    image.save(path, "PNG", exif=exif)


@pytest.fixture
def folders(tmp_path):
    for name, greys in GREYS.items():
        folder = tmp_path / ("random" if name == "random" else f"concepts/{name}")
        for number, grey in enumerate(greys):
            file = f"{number:02}.png" if number < 8 else f"more/{number:02}.PNG"
            save(grey, folder / file, ["RGB", "L", "RGBA", "turned", "P", "16 bits"][number % 6])
        for litter in (".DS_Store", "._00.png", "notes.txt", ".ipynb_checkpoints/00.png", "../.git/HEAD"):
            (folder / litter).parent.mkdir(exist_ok=True)
            (folder / litter).write_text("no image")
    return tmp_path / "concepts", tmp_path / "random"


def test_untidy_folders_paths_and_images_give_what_tensors_give(folders):
    expected = image_study({name: clean(name) for name in ("dots", "stripes")}, clean("random"))
    assert_same(image_study(*map(str, folders), transform=to_tensor), expected)
    paths = sorted(folders[0].glob("dots/[0-9]*.png")) + sorted(folders[0].glob("dots/more/*"))
    concepts = {"dots": list(map(str, paths)), "stripes": list(map(Image.fromarray, GREYS["stripes"]))}
    assert_same(image_study(concepts, folders[1], transform=to_tensor), expected)


def test_folders_that_cannot_be_read_say_why(folders):
    with pytest.raises(ValueError, match="Pass the `transform`"):
        image_study(*folders)
    with pytest.raises(ValueError, match="no sub-folder"):
        image_study(folders[0] / "dots/more", folders[1], transform=to_tensor)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        image_study("nowhere", folders[1], transform=to_tensor)
    Image.new("RGB", (5, 5)).save(folders[1] / "small.jpg")
    with pytest.raises(ValueError, match=r"small\.jpg.*[Rr]esize"):
        image_study(*folders, transform=to_tensor)
    cut = folders[0] / "dots/03.png"
    cut.write_bytes(cut.read_bytes()[:60])
    with pytest.raises(ValueError, match=r"Cannot read the image .*dots.03\.png"):
        image_study(*folders, transform=to_tensor)


def test_a_numpy_file_and_a_tuple_of_inputs(tmp_path):
    np.save(tmp_path / "up.npy", CONCEPTS["up"].numpy())
    assert_same(study(concepts={**CONCEPTS, "up": tmp_path / "up.npy"}), study())
    concepts = {name: examples.split(3, 1) for name, examples in CONCEPTS.items()}
    joined = {"forward": lambda net, halves: net(torch.cat(halves, 1))}
    assert_same(study(concepts=concepts, negatives=NEGATIVES.split(3, 1), data=(X.split(3, 1), Y), **joined), study())


def test_each_concept_may_have_its_own_negatives():
    other = torch.randn(18, 6) - 1
    rows = study(concepts={"up": Concept(CONCEPTS["up"], negatives=other), "wide": CONCEPTS["wide"]}).rows
    expected = [study(negatives=other).rows[0], study().rows[1]]
    for row, alone in zip(rows, expected, strict=False):
        assert (row.score, row.effect, row.p_value) == pytest.approx((alone.score, alone.effect, alone.p_value), 1e-4)


@pytest.mark.parametrize("form", ["0/1", "-1/+1", "frame"])
def test_a_table_is_its_columns_sets_under_one_correction(form):
    inputs = torch.randn(60, 6)
    table = (inputs[:, :2] > 0).double().numpy()
    table[:10, 1] = np.nan
    sets = {
        name: Concept(inputs[column == 1], negatives=inputs[column == 0])
        for name, column in zip("ab", table.T, strict=True)
    }
    frame = pd.DataFrame({"a": table[:, 0].astype(bool), "b": pd.array(table[:, 1], "Int8")})
    given = {"0/1": table, "-1/+1": 2 * table - 1, "frame": frame}[form]
    seen = []
    with NET[0].register_forward_pre_hook(lambda _, args: seen.extend(args[0][:, 0].tolist())):
        report = study(
            concepts=concepts_from_labels(inputs, given, names=None if form == "frame" else ["a", "b"]), negatives=None
        )
    assert all(seen.count(value) == 1 for value in inputs[32:, 0].tolist())
    for row, expected in zip(report.rows, study(concepts=sets, negatives=None).rows, strict=True):
        assert row.concept == expected.concept
        for name in ("score", "magnitude", "accuracy", "effect", "alignment", "p_adjusted"):
            assert getattr(row, name) == pytest.approx(getattr(expected, name), 1e-3), name
    assert fit_cavs_from_labels(inputs, frame).names == ["a", "b"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: concepts_from_labels(X, np.arange(50) % 3), "must be 0 or 1"),
        (lambda: concepts_from_labels(X, np.arange(50) % 3 - 1), "must be 0 or 1"),
        (lambda: concepts_from_labels(X, pd.DataFrame({"file": ["a.png"] * 50})), "Keep only the attributes"),
        (lambda: concepts_from_labels(X, Y == 0, within=[0, 1]), "2 values for 50 rows"),
        (lambda: concepts_from_labels(X[:40], Y == 0), "40 examples.*50 rows"),
        (lambda: concepts_from_labels(X, Y == 7), "has 0 examples"),
        (lambda: {"a": Concept(X, negatives=NEGATIVES, groups=[0, 1])}, "50 examples.*2 rows"),
        (lambda: {"a": Concept(X, negatives=NEGATIVES, groups=[np.nan] * 50)}, "none may be missing"),
    ],
)
def test_tables_and_groups_that_do_not_fit(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        study(concepts=make(), negatives=None)


def test_within_strata_the_cav_ignores_what_only_goes_with_them():
    strata = torch.arange(400) % 2
    table = torch.rand(400) < 0.1 + 0.8 * strata
    inputs = 0.1 * torch.randn(400, 6) + torch.eye(6)[0] * strata[:, None] * 3 + torch.eye(6)[1] * table[:, None]
    net = nn.Sequential(nn.Identity(), NET)
    for solver in ("pattern", "logistic"):
        report = study(net, concepts=concepts_from_labels(inputs, table, within=strata), negatives=None, solver=solver)
        assert report.cavs["0"].vectors[0, 1] > 0.99
    across = study(net, concepts=concepts_from_labels(inputs, table, groups=range(400)), negatives=None)
    assert across.cavs["0"].vectors[0, 0] > 0.9


def test_folds_and_resamples_move_whole_groups():
    groups = np.arange(60) // 3
    plan = plan_fits(Sampling.independent(np.arange(60) < 30)._replace(groups=groups), 0, 5, 0)
    by_group = plan.weights.reshape(-1, 20, 3)
    assert (by_group == by_group[..., :1]).all()
    assert plan.held_out.sum(0).tolist() == [1] * 60


def test_held_out_accuracy_does_not_reward_remembering_a_source():
    net = nn.Sequential(nn.Identity(), nn.Linear(200, 3))
    examples, negatives = (torch.randn(20, 200).repeat_interleave(5, 0) + 0.5 * torch.randn(100, 200) for _ in "ab")
    data, sources = (torch.randn(6, 200), Y[:6]), torch.arange(100) // 5
    assert study(net, "0", {"a": examples}, negatives, data).rows[0].accuracy > 0.9
    grouped = {"a": Concept(examples, groups=sources)}, Concept(negatives, groups=sources + 20)
    assert study(net, "0", *grouped, data).rows[0].accuracy < 0.7


@pytest.mark.parametrize("size", [50, 3000])
def test_copies_are_found_and_close_independent_examples_are_not(size):
    sources = torch.randperm(size) // 5
    found = find_sources(torch.randn(size // 5, 64)[sources] + 0.05 * torch.randn(size, 64), torch.randn(size, 9))
    assert size // 5 <= len(set(found)) == len(set(zip(found, sources.tolist(), strict=True))) <= 1.1 * size / 5
    for features in (2, 6, 64):
        assert len(set(find_sources(torch.randn(size, features), torch.randn(size, 9)))) >= 0.9 * size


@pytest.mark.parametrize("width", [20, 600])
def test_examples_that_only_a_layer_draws_together_are_independent(width):
    net = nn.Sequential(nn.Linear(width, 8), nn.Linear(8, 2))
    net[0].weight.data[:, 0] = 30  # the layer sees little but a flag

    def row(concept, negatives, **groups):
        sets = {"a": Concept(concept, **groups)}, Concept(negatives, groups=range(60, 120) if groups else None)
        return run_tcav(net, "0", *sets, concept, targets=[1], progress=False).rows[0]

    concept, negatives = torch.randn(2, 60, width)
    concept[:, 0], negatives[:, 0] = 1, torch.arange(60) % 2
    found, wanted = row(concept, negatives), row(concept, negatives, groups=range(60))
    assert (found.p_value, found.effect_low) == pytest.approx((wanted.p_value, wanted.effect_low))
    assert found.significant
    frames = [x[torch.arange(60) % 3] + 1e-4 * torch.randn(60, width) for x in (concept, negatives)]
    assert not row(*frames).significant  # twenty copies of each of three inputs are three sources


def test_examples_on_another_scale_are_refused():
    raw = {"dots": clean("dots") * 255}
    with pytest.raises(ValueError, match=r"Concept 'dots' has values up to about 2[45]..*check_scale=False"):
        image_study(raw, clean("random"))
    with pytest.raises(ValueError, match=r"`negatives` has values up to about 2[45]."):
        image_study({"dots": clean("dots")}, clean("random") * 255)
    assert len(image_study(raw, clean("random"), check_scale=False).rows) == 2


def test_a_rare_large_value_is_no_other_scale():
    rich = {name: examples.clone() for name, examples in CONCEPTS.items()}
    rich["up"][0, 0], outlier = 1e4, X.clone()
    outlier[3, 2] = 1e5
    assert len(study(concepts=rich).rows) == len(study(data=(outlier, Y)).rows) == 4


@pytest.mark.parametrize("pool", [None, "mean"])
def test_alignment_and_impact_against_a_plain_implementation(pool):
    row = image_study({"dots": clean("dots") ** 2}, clean("random"), impact=True, pool=pool, task="multiclass").rows[1]
    hidden = CNN[:2](IMAGES).detach().requires_grad_()
    difference = (CNN[:2](clean("dots") ** 2).mean(0) - CNN[:2](clean("random")).mean(0)).detach()
    gradient = torch.autograd.grad(CNN[2:](hidden)[:, 1].sum(), hidden)[0][0]  # the same for all, as the head is linear
    if pool:
        difference, gradient = difference.mean((1, 2), keepdim=True), gradient.sum((1, 2))
    before, after = (CNN[2:](x).softmax(1)[:, 1].detach() for x in (hidden, hidden - difference))
    assert row.impact == pytest.approx(float((before - after).mean()), abs=1e-6)
    assert row.alignment == pytest.approx(
        float(torch.cosine_similarity(gradient.flatten(), difference.flatten(), 0)), 1e-4
    )
    assert np.isnan(image_study({"dots": clean("dots")}, clean("random")).rows[0].impact)


def test_the_impact_on_a_regression_is_in_its_units():
    net = nn.Sequential(nn.Identity(), nn.Linear(6, 1))
    row = study(net, data=X, targets=None, impact=True).rows[0]
    assert row.impact == pytest.approx((net[1].weight[0] @ (CONCEPTS["up"].mean(0) - NEGATIVES.mean(0))).item(), 1e-4)


def test_layer_activations_of_a_loader():
    loader = DataLoader(TensorDataset(IMAGES, torch.arange(10)), batch_size=4)
    torch.testing.assert_close(layer_activations(CNN, "1", loader), CNN[:2](IMAGES))
    torch.testing.assert_close(layer_activations(CNN, "1", loader, pool="mean"), CNN[:2](IMAGES).mean((2, 3)))


def test_a_large_report_shows_its_strongest_rows():
    net = nn.Sequential(nn.Identity(), nn.Linear(40, 150))
    concepts = {"planted": torch.randn(40, 40) + 8 * net[1].weight[77].detach(), "none": torch.randn(40, 40)}
    report = study(
        net, "0", concepts, torch.randn(40, 40), (torch.randn(150, 40), torch.arange(150)), targets=range(150)
    )
    lines = str(report).splitlines()[2:]  # after the headline
    assert (lines.index(""), lines[3].split()[:2], lines[3].split()[-3]) == (53, ["77", "planted"], "specific")
    assert "of 300 rows" in lines[54]
    assert report.plot()[1].get_yticklabels()[0].get_text() == "class 77: planted"
    assert report.plot("heatmap")[1].images[0].get_array().shape == (40, 2)


def test_rows_are_matched_only_to_examples_with_a_clear_order(folders):
    paths, table = sorted(folders[1].glob("[0-9]*.png")), np.arange(8) % 2
    found, wanted = (
        image_study(concepts_from_labels(x, table), None, transform=to_tensor)
        for x in (pd.Series(map(str, paths), index=range(5, 13)), clean("random")[:8])
    )
    assert_same(found, wanted)
    with pytest.raises(ValueError, match="list of their paths"):
        concepts_from_labels(folders[1], table)
    with pytest.raises(ValueError, match="sampler of its own"):
        Concept(DataLoader(X, sampler=[2, 0, 1]), groups=[0, 0, 1])
    Image.fromarray(np.ones((6, 8), np.float32)).save(folders[1] / "float.tif")
    with pytest.raises(ValueError, match=r"float\.tif.* 32-bit"):
        image_study(*folders, transform=to_tensor)
