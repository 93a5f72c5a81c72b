import ast
import re
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import explainmetrics
from explainmetrics import callbacks

ROOT = Path(explainmetrics.__file__).parent
LAYERS = [
    "huggingface",
    "callbacks",
    "concepts",
    "evaluation",
    "results",
    "metrics",
    "functional",
    "explainer_registry",
    "perturbation",
    "explainers",
    "adapters",
    "model",
    "plots",
    "data",
    "core",
]
MODEL_TIERS = ["trace", "execution", "probing"]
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
    layer = path.split("/")[0].removesuffix(".py")
    for name in imported_names(source):
        top, *parts = name.split(".")
        private = [i for i, part in enumerate(parts) if part.startswith("_") and not part.endswith("__")]
        if not top:
            yield f"{name} is a relative import"
        elif (top, path) in (("captum", "explainers/integrated.py"), ("transformers", "huggingface/callbacks.py")):
            continue
        elif top in PEERS or (top in LIGHTNING and packages[:1] != ["callbacks"]):
            yield f"{name} is not for this layer to import"
        elif top != "explainmetrics":
            if private and path not in PRIVATE_CALLS:
                yield f"{name} is private to its library"
        elif layer != "__init__" and parts[0] not in LAYERS[LAYERS.index(layer) :]:
            yield f"{name} points upwards"
        elif private and parts[: private[-1]] != packages:
            yield f"{name} is private to another package or module"


def test_imports_point_down_and_reach_nothing_private():
    files = {file.relative_to(ROOT).as_posix(): file.read_text(encoding="utf-8") for file in ROOT.rglob("*.py")}
    assert {path.split("/")[0].removesuffix(".py") for path in files} == {"__init__", *LAYERS}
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


def test_no_folder_holds_more_than_twenty_modules():
    assert max(Counter(file.parent for file in ROOT.rglob("*.py") if file.stem != "__init__").values()) <= 20


def test_a_type_name_means_one_thing():
    tops = [node for file in ROOT.rglob("*.py") for node in ast.parse(file.read_text(encoding="utf-8")).body]
    names = [node.name for node in tops if isinstance(node, ast.ClassDef)]
    names += [getattr(node.targets[0], "id", "") for node in tops if isinstance(node, ast.Assign)]
    repeated = {name for name, count in Counter(names).items() if count > 1 and re.match("[A-Z]+[a-z]", name)}
    assert repeated == set(callbacks.__all__)  # one for each Trainer


def test_importing_the_package_does_not_import_lightning():
    code = "import sys, explainmetrics; assert not {'lightning', 'pytorch_lightning'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def package_imports():
    """For each module of the package, those that it imports, also only for its types."""
    modules = {".".join(file.relative_to(ROOT.parent).with_suffix("").parts): file for file in ROOT.rglob("*.py")}
    return {
        module: {name.rpartition(".")[0] for name in imported_names(file.read_text(encoding="utf-8"))} & modules.keys()
        for module, file in modules.items()
    }


def test_no_imports_run_in_a_circle():
    imports = package_imports()
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)


def test_the_model_package_has_tiers():
    def tier(module):
        folder = module.split(".")[2]
        return MODEL_TIERS.index(folder) if folder in MODEL_TIERS else len(MODEL_TIERS)

    inside = {module: used for module, used in package_imports().items() if module.startswith("explainmetrics.model.")}
    pairs = [(module, other) for module, used in inside.items() for other in used & inside.keys()]
    assert pairs
    assert [(module, other) for module, other in pairs if tier(other) > tier(module)] == []
