"""Modules and optimizers that the first release pickled. Never make these files again.

Each holds a module, its FusedAdam after one step, inputs, and that release's results for the next step.
"""

from pathlib import Path

import pytest
import torch
from support.torch_tensors import assert_tensors_close
from support.transformers_models import IS_VERSION_4

STORED = Path(__file__).parents[1] / "golden" / "torch"


@pytest.mark.parametrize("name", ["layer.pt", "patched.pt"])
def test_training_goes_on_as_it_would_have(device, name):
    if name == "patched.pt" and IS_VERSION_4:
        pytest.skip("It holds modules of Transformers 5")
    stored = torch.load(STORED / name, map_location=device, weights_only=False)
    module, optimizer = stored["module"], stored["optimizer"]
    output = module(**stored["inputs"])
    output = getattr(output, "logits", output)  # with the patch's values at padding
    output.sin().sum().backward()
    optimizer.step()
    assert_tensors_close({"output": output, **dict(module.named_parameters())}, stored["expected"], 1e-4)
