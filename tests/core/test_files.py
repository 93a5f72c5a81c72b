"""Saving and opening CAVs, and the memory that a study may take."""

import io
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import explainmetrics as em
from explainmetrics.core import memory

NET = nn.Sequential(nn.Sequential(nn.Linear(3, 4), nn.Tanh()), nn.Linear(4, 4), nn.Flatten(), nn.Linear(8, 2))
X = torch.randn(30, 2, 3, generator=torch.Generator().manual_seed(0))


def fitted(layer="1", **options):
    return em.run_tcav(NET, layer, {"c": X + 1}, X, X, targets=0, progress=False, **options).cavs[layer]


def score(cavs, layer, model=NET, **options):
    return em.run_tcav(model, layer, None, None, X, cavs=cavs, targets=0, progress=False, **options).rows[0].magnitude


def test_a_save_that_fails_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def half_written(value, stream):
        stream.write(b"PK")
        raise OSError("No space left on device")

    cavs, path = fitted(), tmp_path / "cavs.pt"
    cavs.save(path)
    monkeypatch.setattr(torch, "save", half_written)
    with pytest.raises(OSError, match="No space"):
        cavs.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert torch.equal(em.CAVs.load(path).vectors, cavs.vectors)


def test_a_save_keeps_links_and_permissions(tmp_path):
    (tmp_path / "real.pt").touch(0o640)
    (tmp_path / "link.pt").symlink_to("real.pt")
    fitted().save(tmp_path / "link.pt")
    assert (em.CAVs.load(tmp_path / "real.pt").names, (tmp_path / "real.pt").stat().st_mode & 0o777) == (["c"], 0o640)


def saved(value):
    torch.save(value, stream := io.BytesIO())
    return stream.getvalue()


def archive():
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as file:
        file.writestr("table.csv", "1,2")
    return stream.getvalue()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "it is empty"),
        (saved({"version": 2, "vectors": torch.ones(999)})[:-200], "cut short"),
        (saved({"version": 2, "vectors": torch.ones(999)})[:40], "cut short"),
        (archive(), "another program's archive"),
        (b"name,value\n1,2\n", "not saved by torch"),
        (saved(nn.Linear(1, 1)), "objects other than tensors"),
        (saved({"weight": torch.ones(1)}), "not a CAV file"),
        (saved({"version": 1}), "not a CAV file"),
        (saved({"version": "1.0"}), "not a CAV file"),
    ],
    ids=range(9),
)
def test_an_empty_cut_or_foreign_file_says_so(tmp_path, contents, message):
    (path := tmp_path / "cavs.pt").write_bytes(contents)
    for read in (em.CAVs.load, lambda path: score(path, "1")):
        with pytest.raises(ValueError, match=message):
            read(path)


def test_cavs_of_another_layer_or_pooling_are_refused(tmp_path):
    fitted(pool="mean").save(path := tmp_path / "cavs.pt")
    assert (em.CAVs.load(path).layer, em.CAVs.load(path).pool) == ("1", "mean")
    wrapped = nn.ModuleDict({"net": NET})
    inside = {"model": wrapped, "forward": lambda model, x: model["net"](x), "pool": "mean"}
    assert score(path, "net.1", **inside) == score(path, "1", pool="mean")
    for layer, options in [("0.1", {"pool": "mean"}), ("1", {"pool": "first"}), ("net.0.1", inside)]:
        with pytest.raises(ValueError, match=r"fitted at layer '1' with `pool='mean'`.*check_cavs=False"):
            score(path, layer, **options)
        assert score(path, layer, check_cavs=False, **options) == score(em.CAVs.load(path).vectors, layer, **options)


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/slurm/job/step", "slurm/job/memory.max"),
        ("7:memory:/slurm/job/step", "memory/slurm/job/memory.limit_in_bytes"),
    ],
)
def test_the_limit_of_a_nested_control_group_counts_and_a_mapped_file_does_not(tmp_path, monkeypatch, line, file):
    (tmp_path / "cgroup").write_text(f"3:cpu:/elsewhere\n{line}\n")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("0\n")
    monkeypatch.setattr(memory, "_PROCESS_GROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    with pytest.raises(MemoryError):
        fitted()
    before = memory.free_bytes(torch.device("cpu"))
    mapped = np.memmap(tmp_path / "data", np.uint8, "w+", shape=2**27)
    mapped[::4096] = 1
    assert abs(memory.free_bytes(torch.device("cpu")) - before) < 2**25
