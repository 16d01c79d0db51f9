"""Small Transformers models and batches, and their results with and without `patch`."""

import copy

import torch
import transformers

from rawkernels.model.torch import patch
from support.torch_tensors import assert_tensors_close

IS_VERSION_4 = transformers.__version__.startswith("4.")
VOCABULARY = 53
MASKS = {
    "none": None,
    "full": [[1] * 7] * 4,
    "right": [[1] * n + [0] * (7 - n) for n in (7, 3, 1, 6)],
    "holes": [[1, 0, 1, 1, 0, 1, 0], [1] * 7, [1, 0, 0, 0, 0, 0, 1], [1, 1, 0, 1, 1, 1, 1]],
    "left": [[0] * (7 - n) + [1] * n for n in (7, 3, 1, 6)],
}


_SPECIAL = {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
_V3 = {"relative_attention": True, "share_att_key": True, "position_biased_input": False}
_V3 |= {"norm_rel_ebd": "layer_norm", "pos_att_type": "p2c|c2p"}
#: Their windows and buckets are shorter than the batches.
NEWER_FAMILIES = {
    "ModernBert": _SPECIAL
    | {"cls_token_id": 2, "sep_token_id": 3, "local_attention": 4, "num_hidden_layers": 4},
    "DebertaV2": _V3 | {"position_buckets": 4, "max_relative_positions": 6},
    "MPNet": {},
    "EuroBert": _SPECIAL | {"num_key_value_heads": 1, "mask_token_id": 4},
    "Qwen3": _SPECIAL
    | {"num_key_value_heads": 1, "head_dim": 24, "classifier_dropout": 0.0, "use_cache": False},
}


def make_model(device, family="Bert", head="ForMaskedLM", **fields):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 44, "num_hidden_layers": 3}
    rest = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "max_position_embeddings": 16}
    rest |= NEWER_FAMILIES.get(family, {})
    if family == "DistilBert":
        sizes = {"dim": 32, "n_heads": 2, "hidden_dim": 44, "n_layers": 3}
        rest = dict.fromkeys(["dropout", "attention_dropout", "qa_dropout", "seq_classif_dropout"], 0.0)
    elif family == "Electra":
        rest |= {"embedding_size": 20, "summary_last_dropout": 0.0}
    config = getattr(transformers, f"{family}Config")(vocab_size=VOCABULARY, **sizes | rest | fields)
    model = getattr(transformers, family + head)(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    return model.to(device)


def make_batch(device, mask="right", head="ForMaskedLM", family="Bert"):
    ids = torch.randint(2, VOCABULARY, (4, 7))
    batch = {"input_ids": ids} | (
        {} if family in ("DistilBert", *NEWER_FAMILIES) else {"token_type_ids": ids % 2}
    )
    real = torch.tensor(MASKS[mask] or MASKS["full"])
    if MASKS[mask]:
        batch["attention_mask"] = real
    if family == "Qwen3":  # its classifier finds the padding by its id
        batch["input_ids"] = ids.where(real == 1, 1)
    scored = (real == 1) & (ids % 3 > 0)
    if head == "ForMultipleChoice":
        batch = {name: tensor.view(2, 2, 7) for name, tensor in batch.items()}
    batch |= {
        "ForMaskedLM": {"labels": ids.where(scored, -100)},
        "ForPreTraining": {"labels": ids.where(scored, -100), "next_sentence_label": ids[:, 0] % 2},
        "ForTokenClassification": {"labels": (ids % 2).where(scored, -100)},
        "ForSequenceClassification": {"labels": ids[:, 0] % 2},
        "ForMultipleChoice": {"labels": ids[:2, 0] % 2},
        "ForQuestionAnswering": {"start_positions": ids[:, 0] * 0, "end_positions": ids[:, 0] * 0},
        "Model": {},
    }[head]
    if (family, head) == ("Electra", "ForPreTraining"):  # its loss leaves out padding by the mask
        del batch["next_sentence_label"]
        batch["labels"] = ids % 2
    return {name: tensor.to(device) for name, tensor in batch.items()}


def results(model, batch, loss_of=lambda output: output.loss, **options):
    """The outputs on real tokens, and the gradients."""
    model.zero_grad()
    output, found = model(**batch, **options), {}
    loss_of(output).backward()
    real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])) != 0
    for name, value in output.items():
        for i, tensor in enumerate(value if isinstance(value, tuple) else [value]):
            found[f"{name} {i}"] = tensor[real] if tensor.shape[:2] == real.shape else tensor
    return found | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_like_unpatched(model, batch, tolerance=1e-4, **options):
    expected = results(model, batch, **options)
    actual = results(patch(copy.deepcopy(model)), batch, **options)
    assert_tensors_close(actual, expected, tolerance, floor=1e-2)  # some gradients are 0 but for rounding
