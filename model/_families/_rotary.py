"""Reading the base of rotary positions, in the spelling of Transformers 5 and in those before it."""

from collections.abc import Mapping
from typing import Any

from ._config import refusal

SUPPORTED = {"rope_scaling": None, "partial_rotary_factor": 1}


def with_theta(stored: Mapping[str, Any], key: str, parameters: object, name: str) -> dict[str, Any]:
    """`stored` with the base under its older `key`. The newer `parameters`, which are called `name`, win."""
    parameters = parameters or {}
    if not isinstance(parameters, Mapping):
        raise refusal(name, parameters, "a JSON object")
    plain = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1}
    for setting, value in parameters.items():
        if setting != "rope_theta" and (setting not in plain or value != plain[setting]):
            raise refusal(f"{name}.{setting}", value, "rotary positions of the default type")
    result = {**stored, **({key: parameters["rope_theta"]} if "rope_theta" in parameters else {})}
    if result.get(key, 1) is None:
        raise refusal(key, None, "a number")
    return result


def rope_parameters(theta: float | None) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": theta}
