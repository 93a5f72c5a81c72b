import ast
import subprocess
import sys
from pathlib import Path

import explainmetrics

ROOT = Path(explainmetrics.__file__).parent
LAYERS = ["callbacks", "evaluation", "concepts", "metrics", "functional", "explainers", "model", "plots", "core"]


def test_imports_point_one_way_and_peers_are_never_imported():
    for file in ROOT.glob("*/*.py"):
        layer = file.parent.name
        nodes = list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
        names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        for package, *path in (name.split(".") for name in names):
            assert package not in ("captum", "quantus", "sklearn", "torch_concepts", "xplique"), file
            assert layer == "callbacks" or package not in ("lightning", "lightning_fabric", "pytorch_lightning"), file
            assert package != "explainmetrics" or LAYERS.index(path[0]) >= LAYERS.index(layer), file


def test_importing_the_package_does_not_import_lightning():
    code = "import sys, explainmetrics; assert not {'lightning', 'pytorch_lightning'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
