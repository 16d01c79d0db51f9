"""An optimizer's settings, checked."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from rawkernels._checks import as_choice, as_flag, as_number
from rawkernels._records import Update

GROUP_SETTINGS = "lr", "betas", "eps", "weight_decay"


def checked_update(betas: Any, eps: object, weight_decay: object, bias_correction: object) -> Update:
    """An `Update` with a learning rate of 1, from settings that a user gave."""
    if not hasattr(betas, "__len__") or len(betas) != 2:
        raise ValueError(f"betas: got {betas!r}, expected two numbers")
    return Update(
        1.0,
        as_number("betas[0]", betas[0], 0, below=1),
        as_number("betas[1]", betas[1], 0, below=1),
        as_number("eps", eps, 0),
        as_number("weight_decay", weight_decay, 0),
        as_flag("bias_correction", bias_correction),
    )


def checked_limits(min_coeff: object, max_coeff: object) -> tuple[float, float]:
    """The bounds of LAMB's trust ratio."""
    lowest = as_number("min_coeff", min_coeff, 0)
    return lowest, as_number("max_coeff", max_coeff, lowest)


class Settings(NamedTuple):
    """All that reaches the kernels by value, so that a graph is stale once it changes."""

    updates: tuple[Update, ...]  # one for each group
    max_norm: float
    measure: bool  # whether gradients are measured before they are applied
    rule: tuple[Any, ...]  # the optimizer's own options


def checked_groups(
    groups: Iterable[Mapping[str, Any]], params: Iterable[object]
) -> tuple[dict[str, Any], ...]:
    """The user's groups, then one of the parameters that they leave."""
    rest, result = dict.fromkeys(params), []
    for i, group in enumerate(groups):
        names = group.get("params") if isinstance(group, Mapping) else None
        if isinstance(names, str) or not isinstance(names, Iterable):
            raise TypeError(f"groups[{i}]: got {group!r}, expected a mapping with a list under 'params'")
        for key in group.keys() - {"params"}:
            as_choice(f"groups[{i}]", key, GROUP_SETTINGS)
        names = tuple(names)
        for name in names:
            if not isinstance(name, str | int) or name not in rest:
                got = repr(name) if isinstance(name, str | int) else f"a {type(name).__name__}"
                raise ValueError(f"groups[{i}]: got {got}, expected names of parameters, each once")
            del rest[name]
        result.append({**group, "params": names})
    return (*result, {"params": tuple(rest)}) if rest else tuple(result)
