"""The planner, the workspace and the flat parameters."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.hardships import seeded

from rawkernels.model import Encoder, LayerConfig
from rawkernels.model._core.parameters import Parameters
from rawkernels.model._core.planner import ALIGNMENT, BYTE, Buffer, Plan
from rawkernels.model._core.workspace import Workspace


@seeded(100)
@given(st.lists(st.tuples(st.integers(0, 3000), st.integers(0, 5), st.integers(0, 5)), max_size=14))
def test_live_buffers_never_overlap(specs):
    plan = Plan(Buffer(str(i), (size,), BYTE, *sorted(life)) for i, (size, *life) in enumerate(specs))
    for moment in range(6):
        live = [
            (plan.offsets[b.name], b.size) for b in plan.buffers if b.first <= moment <= b.last and b.size
        ]
        for (start, size), (following, _) in itertools.pairwise([*sorted(live), (plan.size, 0)]):
            assert start % ALIGNMENT == 0 and start + size <= following


def test_buffers_that_are_never_live_together_share_bytes():
    assert Plan(Buffer(str(moment), (1024,), BYTE, moment, moment) for moment in range(4)).size == 1024


def test_the_workspace_keeps_recent_shapes_until_it_moves(backend):
    workspace = Workspace(backend, capacity=2)

    def bind(size):
        workspace.reserve(size, "")
        return workspace.bind(size, Plan([Buffer("a", (size,), BYTE)]), lambda views: views)

    first = bind(1024)
    memory = workspace.memory
    bind(512)
    assert workspace.get(1024) is first
    bind(256)
    assert workspace.get(512) is None and workspace.get(1024) is first and workspace.memory is memory
    bind(2048)
    assert workspace.get(1024) is None and workspace.size == 2048


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("mask", [None, np.ones((2, 9), bool)], ids=["no mask", "keys"])
def test_workspace_size_is_what_a_pass_takes(backend, training, mask):
    encoder = Encoder(LayerConfig(16, 2), 3, backend).train(training)
    encoder.forward(np.ones((2, 9, 16), np.float32), mask)
    assert encoder.workspace_size(2, 9) == encoder._workspace.size
    assert encoder.workspace_size(0, 9) == 0


@pytest.mark.parametrize("pre", [True, False])
def test_what_each_further_layer_costs(backend, pre):
    def cost(config, training=True):
        sizes = [Encoder(config, n, backend).train(training).workspace_size(8, 128) for n in (4, 5)]
        return (sizes[1] - sizes[0]) / (8 * 128 * 64 * 4)  # in [tokens, hidden] arrays

    config = LayerConfig(64, 1, pre_layer_norm=pre)
    lean = replace(config, normalize_invertible=True, gelu_checkpoint=True, attn_dropout_checkpoint=True)
    assert 12 < cost(config) < 12.2
    assert 6 < cost(lean) < 6.1
    assert cost(config, training=False) == 0


def test_parameters_are_aligned_and_hide_their_padding(backend, dtype):
    params = Parameters(backend, dtype, {"bias": (3,), "table": (5, 7), "last": (1,)}, {"table": 8})
    params.load_state_dict({name: np.ones(slot.shape) for name, slot in params.slots.items()})
    assert "table" in params and len(params) == 3 and not params.exposed
    assert (
        params["table"].shape == params.grads["table"].shape == params.state_dict()["table"].shape == (5, 7)
    )
    assert backend.to_numpy(params.kernel_weights["table"])[:, 0].tolist() == [1] * 5 + [0] * 3
    for views in (params, params.grads, params.kernel_weights, params.kernel_grads):
        assert all(backend.address(view) % ALIGNMENT == 0 for view in views.values())
