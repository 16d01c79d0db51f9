"""What Sentence Transformers' `CrossEncoder` does around a model with one logit. It computes nothing."""

from pathlib import Path
from typing import NamedTuple

from .._core.messages import InputError
from .folder import CONFIG
from .options import Options
from .sentence import GENERAL, MODULES, TextSettings, read_modules, read_prompts, refuse_chat_template

_ACTIVATIONS = "Sigmoid", "Identity", "Tanh"  # of torch.nn


class CrossEncoderModel(NamedTuple):
    activation: str = "sigmoid"
    default_prompt: str = ""  # which goes before the query
    text: TextSettings = TextSettings()

    @classmethod
    def load(cls, folder: Path) -> "CrossEncoderModel":
        config, general = Options.read(folder / CONFIG), Options.read(folder / GENERAL)
        places = [
            (config.part("sentence_transformers"), "activation_fn"),
            (config, "sbert_ce_default_activation_function"),
        ]
        prompt, text = "", TextSettings()
        if general.get("model_type", str) == "CrossEncoder" and (folder / MODULES).is_file():
            kinds = [module.kind for module in read_modules(folder / MODULES)]
            if kinds != ["Transformer"]:
                raise InputError(f"{folder / MODULES} lists {', '.join(kinds)}; expected a Transformer alone")
            places.insert(0, (general, "activation_fn"))
            _, prompt = read_prompts(general)
            text = TextSettings.load(folder, "sequence-classification")
        elif "ForSequenceClassification" in str(config.get("architectures", list)):
            refuse_chat_template(folder)  # any other model gets a new head, which is saved without it
        for options, key in places:
            if path := options.get(key, str):
                if not path.startswith("torch.nn.") or path.rpartition(".")[2] not in _ACTIVATIONS:
                    raise options.refusal(key, f"one of torch.nn's {', '.join(_ACTIVATIONS)}")
                return cls(path.rpartition(".")[2].lower(), prompt, text)
        return cls(default_prompt=prompt, text=text)
