"""The public names and their signatures are those in public_names.txt.

After a deliberate change, rewrite it with `PYTHONPATH=tests python tests/package/test_public_names.py`.
"""

import dataclasses
import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest
from support.packages import needs

PIN = Path(__file__).with_name("public_names.txt")
MODULES = "rawkernels", "rawkernels.model", "rawkernels.model.torch", "rawkernels.model.jax"


def signature(function):
    """Without annotations, whose spelling differs between versions of Python and NumPy."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name not in ("self", "cls")]
    return re.sub(r"<(?:class|function) '?([\w.]+)[^>]*>", r"\1", str(inspect.Signature(bare)))


def members(kind):
    """Those that this package defines, and not those inherited from a framework."""
    ours = [base for base in reversed(kind.__mro__) if base.__module__.startswith("rawkernels")]
    for name, member in sorted({name: m for base in ours for name, m in vars(base).items()}.items()):
        if name.startswith("_") and name not in ("__init__", "__call__"):
            continue
        if isinstance(member, property | functools.cached_property):
            yield name
        elif inspect.isroutine(member) and not (name == "__init__" and getattr(kind, "_is_protocol", False)):
            yield name + signature(getattr(kind, name))
            if name == "__init__" and "**" in signature(member):  # it passes these on
                yield "super().__init__" + signature(super(kind, kind).__init__)


def describe(module_name):
    module = importlib.import_module(module_name)
    lines = [f"[{module_name}]"]
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value):
            lines += [f"class {name}", *(f"    {member}" for member in members(value))]
        else:
            lines.append(name + signature(value) if callable(value) else name)
    if module_name == "rawkernels.model":
        from rawkernels.model._tasks._settings import Settings

        lines.append("settings of train")
        lines += [f"    {field.name}={field.default!r}" for field in dataclasses.fields(Settings)]
    return lines


@pytest.mark.parametrize("module", MODULES)
def test_names_and_signatures_are_as_pinned(module):
    if module.endswith(("torch", "jax")):
        needs(module.rpartition(".")[2])
    (pinned,) = (part for part in PIN.read_text().split("\n\n") if part.startswith(f"[{module}]"))
    assert describe(module) == pinned.splitlines(), __doc__


if __name__ == "__main__":
    PIN.write_text("\n\n".join("\n".join(describe(module)) for module in MODULES) + "\n")
