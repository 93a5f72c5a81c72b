import ast
import subprocess
import sys
from pathlib import Path

import pytest

import explainmetrics

ROOT = Path(explainmetrics.__file__).parent
LAYERS = [
    "callbacks",
    "concepts",
    "evaluation",
    "metrics",
    "functional",
    "perturbation",
    "explainers",
    "adapters",
    "model",
    "plots",
    "core",
]
PEERS = {"captum", "quantus", "sklearn", "torch_concepts", "transformers", "xplique"}
LIGHTNING = {"lightning", "lightning_fabric", "pytorch_lightning"}
PRIVATE_CALLS = {"core/torch_private.py", "callbacks/lightning_private.py"}


def imported_names(source):
    """Every dotted name that a file imports, also inside functions."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


def faults(path, source):
    *packages, _ = path.split("/")
    for name in imported_names(source):
        top, *parts = name.split(".")
        private = [i for i, part in enumerate(parts) if part.startswith("_") and not part.endswith("__")]
        if not top:
            yield f"{name} is a relative import"
        elif (top, path) == ("captum", "explainers/named.py"):
            continue
        elif top in PEERS or (top in LIGHTNING and packages[:1] != ["callbacks"]):
            yield f"{name} is not for this layer to import"
        elif top != "explainmetrics":
            if private and path not in PRIVATE_CALLS:
                yield f"{name} is private to its library"
        elif packages and (parts[0] not in LAYERS or LAYERS.index(parts[0]) < LAYERS.index(packages[0])):
            yield f"{name} points upwards"
        elif private and parts[: private[-1]] != packages:
            yield f"{name} is private to another package or module"


def test_imports_point_down_and_reach_nothing_private():
    files = {file.relative_to(ROOT).as_posix(): file.read_text(encoding="utf-8") for file in ROOT.rglob("*.py")}
    assert {path.split("/")[0] for path in files} == {"__init__.py", *LAYERS}
    assert {path: found for path, source in files.items() if (found := list(faults(path, source)))} == {}


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("concepts/study/run.py", "from explainmetrics.callbacks import TCAVCallback"),
        ("concepts/study/run.py", "def f():\n    import lightning"),
        ("concepts/study/run.py", "from explainmetrics import callbacks"),
        ("concepts/study/run.py", "from ...callbacks import base"),
        ("concepts/study/run.py", "from explainmetrics.concepts.fitting.contrasts import _plan"),
        ("metrics/tcav.py", "from explainmetrics.functional import _scoring"),
        ("metrics/tcav.py", "from explainmetrics.functional._scoring import score"),
        ("model/taps.py", "from torch.utils._pytree import tree_leaves"),
        ("explainers/captum.py", "import captum.attr"),
    ],
)
def test_the_check_sees_each_kind_of_fault(path, source):
    assert len(list(faults(path, source))) == 1


def test_importing_the_package_does_not_import_lightning():
    code = "import sys, explainmetrics; assert not {'lightning', 'pytorch_lightning'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
