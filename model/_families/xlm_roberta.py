"""XLM-R: RoBERTa under another name."""

from .roberta import Roberta


class XlmRoberta(Roberta):
    class_prefix = "XLMRoberta"


FAMILY = XlmRoberta()
