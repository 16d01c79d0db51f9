import os

import pytest
from support.packages import needs

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other tests share the GPU
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
# Compiling is most of these tests' time. This spares LLVM's passes, and leaves XLA's own as they are.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


@pytest.fixture(autouse=True)
def on_the_back_end(backend, monkeypatch):
    jax = needs("jax")
    monkeypatch.setenv("RAWKERNELS_BACKEND", backend.spec)
    try:
        device = jax.devices("gpu" if backend.name == "cuda" else "cpu")[0]
    except RuntimeError as error:
        pytest.skip(str(error))
    with jax.default_device(device):
        yield


@pytest.fixture
def mesh(backend, on_the_back_end):
    """Up to two devices, along the axis "data"."""
    import jax

    return jax.sharding.Mesh(jax.devices("gpu" if backend.name == "cuda" else "cpu")[:2], ("data",))
