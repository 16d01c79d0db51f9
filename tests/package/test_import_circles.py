"""No module of the back ends or the seam imports itself by way of others, even for types or in a function."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_imports_form_no_circle():
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "rawkernels").rglob("*.py")
    }

    def imported_by(path):
        package = ".".join(path.parent.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                for name in (f"{module}.{alias.name}" for alias in node.names):
                    yield name if name in paths else module

    graph = {module: set(imported_by(path)) & paths.keys() for module, path in paths.items()}
    graph["rawkernels._select"] |= {
        "rawkernels.cuda",
        "rawkernels.sycl",
        "rawkernels.numpy",
    }  # by their names
    assert "rawkernels.cuda.profile" in graph["rawkernels.cuda.backend"]
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError
