"""RoBERTa: BERT with positions that pass over padding, and heads of its own."""

from .._network.embeddings import Embeddings
from .._network.steps import Dense, Drop, Normalize, Scores, Step
from ._config import Config, classifier_dropout
from .bert import Bert


class Roberta(Bert):
    class_prefix = "Roberta"
    defaults = {"vocab_size": 50265, "pad_token_id": 1}
    tokenizer_class = "RobertaTokenizer"

    body = "roberta."
    head_modules = {
        **Bert.head_modules,
        "sequence": {"dense_": "classifier.dense", "out_": "classifier.out_proj"},
        "masked_lm": {"dense_": "lm_head.dense", "norm_": "lm_head.layer_norm", "out_": "lm_head"},
    }

    def embeddings(self, config: Config) -> Embeddings:
        return super().embeddings(config)._replace(positions_skip_padding=True)

    def sequence_head(self, config: Config, labels: int) -> tuple[Step, ...]:
        return Drop(classifier_dropout(config), site=1), *super().sequence_head(config, labels)

    def masked_lm_head(self, config: Config) -> tuple[Step, ...]:
        dense = Dense(config.hidden_size, "gelu_erf")  # whatever `hidden_act` says
        return dense, Normalize(config.layer_norm_eps), Scores(config.vocab_size, tied=True)


FAMILY = Roberta()
