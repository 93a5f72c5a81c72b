"""Images, tables, boxes and counts as users really have them."""

from enum import Enum

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

import explainmetrics as em
from explainmetrics import functional as fn
from explainmetrics.callbacks import AttributionCallback
from tests.support.trainers import Wrapped, close, validate

GREYS = np.random.default_rng(0).integers(0, 256, (8, 8, 12), dtype=np.uint8)


def shown(source):
    """The first channel of each image that a study gives to its `transform`."""
    seen, plain = [], torch.rand(8, 96)

    def transform(image):
        seen.append(np.array(image)[..., 0])
        return torch.tensor(seen[-1]).flatten() / 255

    model = nn.Sequential(nn.Linear(96, 4), nn.Linear(4, 2))
    em.run_tcav(model, "0", {"a": source}, plain, plain, targets=[0], transform=transform, num_runs=1, progress=False)
    return np.stack(seen)


def saved(folder, make, name="{}.png", **options):
    for number, grey in enumerate(GREYS):
        make(grey).save(folder / name.format(number), **options)
    return folder


def ink(grey, colour=0):
    return Image.fromarray(np.stack([np.full_like(grey, colour)] * 3 + [255 - grey], -1))


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return {"exif": exif}


FILES = {
    "ink on a transparent ground": (ink, "{}.png", {}),
    "TGA": (Image.fromarray, "{}.tga", {}),
    "PCX": (Image.fromarray, "{}.pcx", {}),
    "no suffix": (Image.fromarray, "{}", {"format": "PNG"}),
    "a 16-bit PGM": (lambda grey: Image.fromarray(grey.astype(np.uint16) * 257), "{}.pgm", {}),
    "a turned TIFF": (lambda grey: Image.fromarray(np.rot90(grey).copy()), "{}.tif", turned()),
}


@pytest.mark.parametrize("kind", FILES)
def test_files_give_the_same_pixels(kind, tmp_path):
    make, name, options = FILES[kind]
    (tmp_path / "notes.txt").write_text("These are no image.")
    np.testing.assert_array_equal(shown(saved(tmp_path, make, name, **options)), GREYS)


def test_links_that_lead_round_give_each_image_once(tmp_path):
    (folder := tmp_path / "a" / "images").mkdir(parents=True)
    (folder / "again").symlink_to(folder)
    (folder / "up").symlink_to(tmp_path)
    Image.fromarray(GREYS[0]).save(tmp_path / "another.png")
    np.testing.assert_array_equal(shown(saved(folder, Image.fromarray)), GREYS)


def test_images_that_would_be_lost_are_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match=r"0\.png.*12-bit"):
        shown(saved(tmp_path, lambda grey: Image.fromarray(grey.astype(np.uint16) * 16)))
    with pytest.raises(ValueError, match=r"0\.png.*transparent"):
        shown(saved(tmp_path, lambda grey: ink(grey, 255)))
    (tmp_path / "phone.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(ValueError, match=r"phone\.heic"):
        shown(saved(tmp_path, Image.fromarray))


def test_a_dark_image_among_bright_16_bit_ones_is_kept(tmp_path):
    saved(tmp_path, lambda grey: Image.fromarray(grey.astype(np.uint16) * 257))
    Image.fromarray(np.full((8, 12), 3 * 257, np.uint16)).save(tmp_path / "0.png")
    assert (shown(tmp_path)[0] == 3).all()


@pytest.mark.parametrize(("mean", "spread"), [(0.45, 0.225), (0.5, 0.5), (0.13, 0.31), (0.5, 1)])
def test_examples_that_were_not_normalised_are_refused_and_noisy_ones_are_not(mean, spread):
    model, raw = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 2)), torch.rand(3, 12, 3, 8, 8)
    normalised = (raw - mean) / spread
    for sets in ((raw[0], *normalised[1:]), (*raw[:2], normalised[2]), (normalised[0], *raw[1:])):
        with pytest.raises(ValueError, match="from 0 to 1"):
            em.run_tcav(model, "0", {"a": sets[0]}, *sets[1:], targets=[0], progress=False)
    em.run_tcav(model, "0", {"noisy": raw[0] + 0.2 * torch.randn_like(raw[0])}, *raw[1:], targets=[0], progress=False)


@pytest.mark.parametrize(
    "codes", [("no", "yes", None), ("False", "TRUE", ""), (False, True, pd.NA), ("0", "1", np.nan), (" N", "Y ", "n/a")]
)
def test_a_table_of_words_is_one_of_numbers(codes):
    cells, x = np.arange(60).reshape(30, 2) % 7 % 3, torch.randn(30, 5)
    numbers = pd.DataFrame(np.where(cells == 2, np.nan, cells), columns=["old", "bald"])
    words = pd.DataFrame([[codes[cell] for cell in row] for row in cells], columns=numbers.columns)
    assert torch.equal(*(em.fit_cavs_from_labels(x, table).vectors for table in (words, numbers)))


@pytest.mark.parametrize("wrong", [["a.png", "b.png"], [0, 37], [0.3, 1], [-1, 0]])
def test_a_tables_error_names_the_column(wrong):
    with pytest.raises((TypeError, ValueError), match="'culprit'"):
        em.concepts_from_labels(torch.ones(2, 3), pd.DataFrame({"old": [0, 1], "culprit": wrong}))


class Boxes(torch.Tensor):
    """As torchvision's: any operation gives a plain tensor, without the format."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def of(cls, values, name):
        boxes = torch.tensor(values).as_subclass(cls)
        boxes.format = Enum("Format", [name])[name]
        return boxes


@pytest.mark.parametrize(("name", "box"), [("XYXY", [2, 1, 6, 7]), ("XYWH", [2, 1, 4, 6]), ("CXCYWH", [4, 4, 4, 6])])
def test_boxes_are_read_in_the_format_that_they_carry(name, box):
    model, x = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(72, 2)), torch.randn(5, 1, 8, 8)
    maps = em.explain(model, x, target=0)
    right = close(float((maps[..., 1:7, 2:6].sum((1, 2, 3)) / maps.sum((1, 2, 3))).mean()))
    for regions in (Boxes.of([box] * 5, name), [Boxes.of([box], name)] * 5):
        assert float(fn.relevance_mass_accuracy(maps, regions)) == right
        result = em.evaluate(model, (x, [0] * 5, regions), em.RelevanceMassAccuracy(), progress=False)
        assert result.rows[0].mean == right
    loader = DataLoader([(image, 0, Boxes.of([box], name)) for image in x], 2)
    assert em.evaluate(model, loader, em.RelevanceMassAccuracy(), progress=False).rows[0].mean == right
    assert (
        validate([AttributionCallback({"mass": em.RelevanceMassAccuracy()})], Wrapped(model), loader)["val/mass"]
        == right
    )


@pytest.mark.parametrize("box", [[0.0, 0.0, 1.0, 1.0], [0.2, 0.1, 1.01, 0.9]])
def test_boxes_in_shares_of_the_image_are_refused(box):
    with pytest.raises(ValueError, match="normalized coordinates"):
        fn.pointing_game(torch.rand(1, 1, 8, 8), torch.tensor([box]))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("steps", lambda n: em.Deletion(steps=n)),
        ("steps", lambda n: em.RelevanceGain(steps=range(n))),
        ("num_draws", lambda n: em.Infidelity(num_draws=n)),
        ("num_draws", lambda n: em.MaxSensitivity(num_draws=n)),
        ("num_runs", lambda n: em.run_tcav(nn.Linear(1, 1), "", {"a": []}, [], [], num_runs=n)),
        ("n_steps", lambda n: em.explain(nn.Linear(1, 1), [], "integrated_gradients", attribute_kwargs={"n_steps": n})),
    ],
)
def test_absurd_counts_are_refused_at_once(name, call):
    with pytest.raises(ValueError, match=f"`{name}`.*at most"):
        call(10**9)
