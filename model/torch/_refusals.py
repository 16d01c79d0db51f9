"""How `patch` refuses what the fused layers would silently leave out."""

from types import MethodType
from typing import NoReturn

from torch import nn


def refuse(name: str, got: str, expected: str) -> NoReturn:
    raise ValueError(f"patch cannot honour {name}: got {got}, expected {expected}")


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling `module` does more than its class's `forward`, beside Transformers' own recording."""
    own = vars(module)
    if own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]:
        return True
    # Transformers 4 records outputs by replacing `forward`, and leaves the original bound in its place.
    if "forward" in own and own["forward"] != MethodType(type(module).forward, module):
        return True
    for hook in own["_forward_hooks"].values():
        if not getattr(hook, "__module__", "").startswith("transformers."):
            return True
    return False


def refuse_module(name: str, module: nn.Module, is_known: bool) -> NoReturn:
    """One that is of an unknown class, or else is intercepted."""
    if is_known:
        refuse(name, "a module with hooks, which the fused layers would skip", "none")
    refuse(name, f"a {type(module).__module__}.{type(module).__name__}", "Transformers' own module")
