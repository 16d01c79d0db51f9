"""CamemBERT: RoBERTa under another name, with the same names for its tensors."""

from .roberta import Roberta


class Camembert(Roberta):
    class_prefix = "Camembert"
    defaults = {"pad_token_id": 1}
    tokenizer_class = "CamembertTokenizer"


FAMILY = Camembert()
