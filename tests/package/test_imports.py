"""What importing the package does, and what it needs."""

import ast
import importlib.metadata
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support.packages import needs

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


def test_every_requirement_has_a_lower_bound():
    requirements = [each for each in REQUIREMENTS if each.name != "rawkernels"]
    assert [
        each.name for each in requirements if not {">=", "=="} & {s.operator for s in each.specifier}
    ] == []
