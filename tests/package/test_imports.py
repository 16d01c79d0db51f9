"""What importing the package does, and what it needs."""

import ast
import importlib.metadata
import re
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support.packages import needs

from rawkernels.model._families import MODEL_TYPES

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
LISTS = PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()
REQUIREMENTS = [Requirement(line) for lines in LISTS for line in lines]

WATCH_IMPORT = """
import importlib, sys

class Watch:  # sees attempts too, so an absent framework hides nothing
    def find_spec(self, name, *where):
        print(name.partition(".")[0])

sys.meta_path.insert(0, Watch())
sys.addaudithook(lambda event, arguments: event == "ctypes.dlopen" and arguments[0] and print("dlopen"))
importlib.import_module(sys.argv[1])
"""
FRAMEWORKS = {"torch", "jax", "transformers"}
DEVICES = {"cupy", "cuda", "nvmath", "dpctl", "dpnp", "mpi4py", "dlopen"}


def reached_by_importing(module):
    command = [sys.executable, "-c", WATCH_IMPORT, module]
    return set(subprocess.check_output(command, text=True).split()) & (FRAMEWORKS | DEVICES)


def test_no_framework_is_imported_and_no_device_touched():
    assert reached_by_importing("rawkernels.model._cli") == set()  # and so both packages above it


def test_an_adapter_imports_its_own_framework_alone():
    needs("jax")
    assert reached_by_importing("rawkernels.model.jax") & FRAMEWORKS == {"jax"}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "needs":
            yield from (name.value for name in node.args[:1] if isinstance(name, ast.Constant))


def test_whatever_the_source_and_the_tests_import_is_declared():
    declared = {canonicalize_name(each.name) for each in REQUIREMENTS}
    paths = [path for folder in ("rawkernels", "model", "tests") for path in (ROOT / folder).rglob("*.py")]
    modules = {name.partition(".")[0] for path in paths for name in imported_by(path)}
    providers = importlib.metadata.packages_distributions()
    undeclared = {
        module
        for module in modules - {"rawkernels", "benchmarks", "support", *sys.stdlib_module_names}
        if module in providers and not declared & set(map(canonicalize_name, providers[module]))
    }
    assert undeclared == set()


ORDER = ["_core", "_layers", "_optim", "_network", "_families", "_hub", "_api", "_data", "_tasks"]
ORDER += ["_inference", "_training", "_cli", "_adapters"]


def relative_imports(path):
    """The modules or names of `model` that a file imports, as their parts."""
    package = path.relative_to(ROOT / "model").parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = *package[: len(package) + 1 - node.level], *(node.module or "").split(".")
            yield from ([*filter(None, base), alias.name] for alias in node.names)
    assert not [name for name in imported_by(path) if name.startswith("rawkernels.model")], path


def test_the_model_layers_imports_run_one_way():
    paths = [path for path in (ROOT / "model").rglob("*.py") if path.parent.name != "model"]
    rank = {folder: place for place, folder in enumerate(ORDER)} | dict.fromkeys(("torch", "jax"), len(ORDER))
    upward = [
        (str(path), parts[0])
        for path in paths
        for own in [path.relative_to(ROOT / "model").parts[0]]
        for parts in relative_imports(path)
        if parts[0] != own and rank[parts[0]] >= rank[own]
    ]
    assert upward == []


def test_only_the_families_and_the_patchs_table_name_a_family():
    paths = [path for path in (ROOT / "model").rglob("*.py") if "_families" not in path.parts]
    others = {name for name in MODEL_TYPES if name != "bert"}  # which is the default
    naming = {
        path.relative_to(ROOT / "model").as_posix()
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and node.value in others
    }
    assert naming - {"_hub/folder.py"} == {"torch/_transformers_families.py"}  # the first lists files' names


def test_notebooks_import_only_public_names():
    for path in (ROOT / "notebooks").glob("*.ipynb"):
        assert not re.findall(r"(?:from|import) rawkernels[\w.]*(?:\._| import _)\w+", path.read_text()), path


def test_every_requirement_has_a_lower_bound():
    requirements = [each for each in REQUIREMENTS if each.name != "rawkernels"]
    assert [
        each.name for each in requirements if not {">=", "=="} & {s.operator for s in each.specifier}
    ] == []
