"""Our models in Transformers, and its gradients under our names."""

import torch
import transformers

from rawkernels.model._api.heads import HEADS
from rawkernels.model._families import family_of
from support.packages import needs

AUTO = {
    None: "AutoModel",
    "sequence": "AutoModelForSequenceClassification",
    "tokens": "AutoModelForTokenClassification",
    "masked_lm": "AutoModelForMaskedLM",
}


def needs_peer(model_type):
    needs("transformers", "5" if model_type == "eurobert" else None)


def peer_class(head):
    return getattr(transformers, AUTO[HEADS[head].kind])


def in_transformers(bert, folder, **options):
    """In float64. It must miss no weight, and find none that it does not expect."""
    needs_peer(bert.config.model_type)
    bert.save_pretrained(folder)
    model, report = peer_class(bert.head).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model.double().eval()


def peer_gradients(bert, peer, names=None):
    """Zeros where it has none."""

    def gradient(name):
        parameter = peer.get_parameter(name)
        return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad

    family, kind = family_of(bert.config.model_type), HEADS[bert.head].kind
    return {
        name: torch.cat(list(map(gradient, family.tensor_names(name, kind)))) for name in names or bert.grads
    }
