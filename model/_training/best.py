"""Following a held-out metric, for --keep-best and --patience."""

from typing import Any

from rawkernels._checks import as_integer, as_number

from .._api.bert import Bert
from .._tasks._settings import Settings
from .checkpoint import Arrays

_LOWER_IS_BETTER = "loss", "mae"


class Best:
    """Every rank follows it alike, since all see the same metrics and have the same weights."""

    def __init__(self, settings: Settings) -> None:
        self.metric = settings.keep_best or "loss"
        self._keeps, self._patience = bool(settings.keep_best), settings.patience
        self.step, self._value = 0, 0.0
        self._waited = 0  # evaluations since
        self.weights: Arrays = {}

    def note(self, step: int, metrics: dict[str, float], bert: Bert) -> None:
        value = float(metrics[self.metric])
        if not self.step or (value < self._value if self.metric in _LOWER_IS_BETTER else value > self._value):
            self.step, self._value, self._waited = step, value, 0
            self.weights = bert.params.snapshot() if self._keeps else {}
        else:
            self._waited += 1

    @property
    def out_of_patience(self) -> bool:
        return self._patience is not None and self._waited >= self._patience

    def position(self) -> dict[str, Any]:
        return {"step": self.step, "value": self._value, "waited": self._waited}

    def restore(self, position: dict[str, Any], weights: Arrays) -> None:
        self.step, self._waited = (as_integer(name, position[name], 0) for name in ("step", "waited"))
        self._value, self.weights = as_number("value", position["value"]), weights
