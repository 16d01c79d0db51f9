"""`patch(model, fp8=True)`."""

import copy

import pytest
import torch
from support.fp8 import needs_fp8
from support.transformers_models import make_batch, make_model, results

from rawkernels.model.torch import patch, unpatch


@pytest.fixture
def model(backend, device):
    needs_fp8(backend)
    return make_model(device, intermediate_size=48).train()


def layer_gradients(model, batch):
    model.zero_grad()
    with torch.autocast(model.device.type, torch.bfloat16):
        loss = model(**batch).loss
    loss.backward()
    return torch.cat([each.grad.flatten() for each in model.bert.encoder.parameters()])


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def test_training_is_in_fp8_and_evaluation_is_not(model, device):
    batch, plain = make_batch(device), patch(copy.deepcopy(model))
    names = list(model.state_dict())
    patch(model, fp8=True)
    assert 0.02 < distance(layer_gradients(model, batch), layer_gradients(plain, batch)) < 0.25
    assert (model.bert._fp8_scales[..., 0] > 0).all()  # both passes have left theirs for the next step
    assert list(model.state_dict()) == names
    assert torch.equal(*(results(each.eval(), batch)["logits 0"] for each in (model, plain)))
    assert not {"fp8", "_fp8_scales"} & vars(unpatch(model).bert).keys()


def test_backward_has_the_scales_of_its_own_forward(model, device):
    patch(model, fp8=True)
    first, second = make_batch(device), make_batch(device)
    expected = layer_gradients(model, first)
    model.zero_grad()
    with torch.autocast(device.type, torch.bfloat16):
        loss = model(**first).loss
        with model.bert.embeddings.register_forward_hook(lambda _, __, out: 1000 * out):
            model(**second)
    loss.backward()
    assert torch.equal(torch.cat([each.grad.flatten() for each in model.bert.encoder.parameters()]), expected)


def test_gradient_checkpointing(model, device):
    batch = make_batch(device)
    expected = layer_gradients(patch(model, fp8=True), batch)
    model.gradient_checkpointing_enable()
    assert torch.equal(layer_gradients(model, batch), expected)


def test_a_shape_without_fp8_products_is_refused(backend, device):
    needs_fp8(backend)
    model = patch(make_model(device).train(), fp8=True)
    with pytest.raises(ValueError, match="intermediate size of 44"):
        layer_gradients(model, make_batch(device))
