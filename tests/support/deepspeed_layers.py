"""Small drop-in layers, and one training step of them."""

from rawkernels.model.torch import DeepSpeedTransformerConfig, DeepSpeedTransformerLayer


def make_config(dropout=0.0, **fields):
    defaults = {"hidden_size": 16, "heads": 2, "initializer_range": 0.2}
    rates = {"attn_dropout_ratio": dropout, "hidden_dropout_ratio": dropout}
    return DeepSpeedTransformerConfig(**defaults | rates | fields)


def make_layer(device, dropout=0.0, **fields):
    return DeepSpeedTransformerLayer(make_config(dropout, **fields)).to(device)


def step(layer, x, dy, mask=None, call=None):
    """The output and all gradients, through `call` if it is given."""
    layer.zero_grad()
    x = x.detach().requires_grad_()
    y = (layer if call is None else call)(x, mask)
    y.backward(dy)
    return {"y": y.detach(), "dx": x.grad} | {name: p.grad for name, p in layer.named_parameters()}
