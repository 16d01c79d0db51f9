"""XLM-R: RoBERTa under another name."""

from .roberta import Roberta


class XlmRoberta(Roberta):
    class_prefix = "XLMRoberta"
    defaults = {"pad_token_id": 1}
    tokenizer_class = "XLMRobertaTokenizer"


FAMILY = XlmRoberta()
