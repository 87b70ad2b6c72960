import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

import spide_scverse as spide

SOURCE = Path(spide.__file__).parent
LAYERS = ["_model", "_run", "_cells", "_stats", "_fit", "_results", "_analyses", "_data", "datasets", "tl", "get", "pl"]
LAYERS += ["_report", "_cli"]


def test_imports_run_downward():
    for rank, layer in enumerate(LAYERS):
        for path in (SOURCE / layer).rglob("*.py"):
            modules = [
                node.module for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)
            ]
            used = {module.split(".")[1] for module in modules if module.startswith("spide_scverse.")}
            assert not used & set(LAYERS[rank + 1 :]), path
            assert rank >= LAYERS.index("_data") or "anndata" not in modules, path


def test_a_private_files_name_is_its_own():
    assert max(Counter(path.name for path in SOURCE.glob("_*/**/[a-z]*.py")).values()) == 1


def test_the_shared_types_import_no_torch():
    script = "import sys, spide_scverse._model.steps; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
