"""Each kernel that can compute a product, the choice among them, and the tuner."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from newer_layers import NewerLayers
from support.closeness import assert_close
from support.conformance import conform
from support.dry_device import DryBackend
from support.fp8 import needs_fp8

from rawkernels._dtypes import as_dtype
from rawkernels._records import FEATURES, Attention, Extent, HeadNorm
from rawkernels.cuda.backend import CudaBackend
from rawkernels.cuda.device import HOPPER, Properties, open_device
from rawkernels.cuda.linear import linear, linear_hopper, tuner
from rawkernels.cuda.linear.product_kernels import candidates, default_kernel
from rawkernels.cuda.products import Choices, Product
from rawkernels.model import LayerConfig, TransformerLayer, tune

FUSED = "forward 200x256x64 float16 bias gelu_tanh extra"
NARROW, WIDE = "mma:128x128", "mma:128x256"


@pytest.mark.parametrize(
    "name",
    [
        FUSED,
        "forward 4x8x8 float16 bias add dropout norm",
        "grad_weight 8x16x3 bfloat16>float32 add",
        "grad_input 1x2x3 float32",
        "forward 4x16x8 bfloat16 silu extra dropout gated",
        "forward 4x192x8 bfloat16 extra norm rotary:64",
    ],
)
def test_names(name):
    assert str(Product.parse(name)) == name


@pytest.mark.parametrize("name", ["", "forward 0x1x1 float16", "sideways 1x1x1 float16", FUSED + " more"])
def test_bad_names(name):
    with pytest.raises(ValueError, match="product: got"):
        Product.parse(name)


def test_choices_are_stored_by_card_and_library(tmp_path, monkeypatch):
    monkeypatch.setenv("RAWKERNELS_CACHE_DIR", str(tmp_path))
    first, second = Choices("card 1"), Choices("card 1")
    first.store("a", "cublaslt:1")
    second.store("b", "cublaslt:2")
    assert Choices("card 1").kernels == {"a": "cublaslt:1", "b": "cublaslt:2"}
    first.store("a", None)
    assert Choices("card 1").kernels == {"b": "cublaslt:2"}
    assert Choices("card 2").kernels == {}
    first.path.write_text("[1")
    with pytest.warns(UserWarning, match="Ignoring"):
        assert Choices("card 1").kernels == {}


def test_two_writers_lose_no_choice(tmp_path, monkeypatch):
    monkeypatch.setenv("RAWKERNELS_CACHE_DIR", str(tmp_path))
    products = [str(i) for i in range(8)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda product: Choices("card").store(product, "cublaslt:1"), products))
    assert sorted(Choices("card").kernels) == products


@pytest.mark.parametrize("stored", ["hopper:1x1", "cublaslt:7", ""])
def test_a_stored_kernel_that_is_gone_yields_to_the_rule(stored, tmp_path, monkeypatch):
    monkeypatch.setenv("RAWKERNELS_CACHE_DIR", str(tmp_path))
    DryBackend(90, monkeypatch)._gpu.choose("forward 8x8x8 float16", stored)
    backend, used = DryBackend(90, monkeypatch), []
    monkeypatch.setattr(linear, "run", lambda block, product, kernel, *_, **__: used.append(kernel))
    x = backend.empty((8, 8), "float16")
    with pytest.warns(UserWarning, match="no such kernel") as warned, backend.operations() as ops:
        for _ in range(2):
            ops.linear(x, x, None, x)
    assert used == ["cublaslt:0"] * 2 and len(warned) == 1


def test_choices_that_cannot_be_stored_still_hold(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RAWKERNELS_CACHE_DIR", str(tmp_path / "file"))
    choices = Choices("card")
    with pytest.warns(UserWarning, match="only as long as this process"):
        choices.store("a", "cublaslt:1")
    assert choices.kernels == {"a": "cublaslt:1"}


@pytest.mark.gpu
@pytest.mark.parametrize("tile", linear_hopper.TILES, ids=str)
@pytest.mark.parametrize("size", [(1, 8, 8), (333, 200, 2456), (5001, 136, 3080)], ids=str)
def test_every_tile(cuda, tile, size, monkeypatch):
    if cuda._gpu.properties.family != HOPPER:
        pytest.skip("These kernels run only on Hopper")
    monkeypatch.setattr(linear, "default_kernel", lambda *_: str(tile))
    rows, inner, columns = size

    def case(rig):
        x, bias, pre = rig.normal(rows, inner), rig.normal(columns), rig.normal(rows, columns)
        weight, transposed = (rig.normal(*s, scale=inner**-0.5) for s in ((columns, inner), (inner, columns)))
        out = {
            name: rig.output(name, rows, columns)
            for name in ("y", "pre", "gelu", "dx", "sum", "dpre", "rebuilt", "total", "normed", "dropped")
        }
        dbias = rig.gradient("dbias", columns, accumulate=False, size=rows**0.5)
        with rig.row_operations(rows, inner, columns) as ops:
            ops.linear(x, weight, bias, out["y"])
            ops.linear_activation(x, weight, bias, "gelu_erf", out["pre"], out["gelu"])
            ops.linear_add_norm(x, weight, bias, None, pre, out["total"], rig.norm(columns), out["normed"])
            ops.linear_add_norm(x, weight, bias, rig.dropout(0.3), pre, out["dropped"])
            ops.linear_grad_input(x, transposed, out["dx"])
            ops.linear_grad_input(x, transposed, out["sum"], pre)
            ops.linear_grad_activation(
                x, transposed, pre, "gelu_erf", out["dpre"], dbias, False, out["rebuilt"]
            )

    conform(cuda, np.dtype(np.float16), case)


@pytest.fixture(
    params=[
        (75, "fp16", WIDE),
        *((*card, tile) for card in ((80, "bf16"), (86, "fp16")) for tile in (NARROW, WIDE)),
        (80, "fp32", NARROW),
    ],
    ids=str,
)
def each_mma_tile(request, cuda, monkeypatch):
    """A back end with another card's kernels, whose products all run in this tile, and their type."""
    architecture, dtype, tile = request.param
    if cuda._gpu.properties.capability < architecture:
        pytest.skip("This GPU is older than those kernels")
    monkeypatch.setenv("RAWKERNELS_CUDA_ARCH", str(architecture))
    monkeypatch.setattr(linear, "default_kernel", lambda *_: tile)
    return CudaBackend(open_device(cuda._index)), as_dtype(dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(1, 8, 8), (333, 200, 2456), (1301, 136, 520), (130, 4096, 72)], ids=str)
def test_every_mma_tile(each_mma_tile, size):
    rows, inner, columns = size

    def case(rig):
        x, bias, given = rig.normal(rows, inner), rig.normal(columns), rig.normal(rows, columns)
        weight, transposed = (rig.normal(*s, scale=inner**-0.5) for s in ((columns, inner), (inner, columns)))
        kept, gelu, alone, dx, rebuilt, dx_alone = (rig.output(str(i), rows, columns) for i in range(6))
        dbias, added = (rig.gradient(f"dbias {n}", columns, accumulate=n, size=rows**0.5) for n in (0, 1))
        with rig.row_operations(rows, inner, columns) as ops:
            ops.linear_activation(x, weight, bias, "gelu_erf", kept, gelu)
            ops.linear_activation(x, weight, bias, "gelu_tanh", None, alone)
            ops.linear_grad_activation(x, transposed, given, "gelu_erf", dx, dbias, False, rebuilt)
        with rig.row_operations(rows, inner, columns) as ops:
            ops.linear_grad_activation(x, transposed, given, "gelu_tanh", dx_alone, added, True)

    conform(*each_mma_tile, case)


@pytest.mark.parametrize(
    ("capability", "name", "default", "offered"),
    [
        (80, "grad_input 16384x3072x768 bfloat16 gelu_erf extra", NARROW, [NARROW, WIDE]),
        (120, "grad_input 16384x3072x768 float16 gelu_tanh", NARROW, [NARROW, WIDE]),
        (80, "grad_input 512x3072x768 bfloat16 gelu_erf extra", "cublaslt:0", [NARROW, WIDE]),  # few tiles
        (80, "forward 16384x3072x768 bfloat16 bias gelu_erf extra", "cublaslt:0", [NARROW, WIDE]),
        (75, "grad_input 16384x3072x768 float16 gelu_erf extra", "cublaslt:0", [WIDE]),
        (80, "grad_input 16384x3072x768 float32 gelu_erf extra", NARROW, [NARROW]),
        (90, "forward 16384x3072x768 float32 bias gelu_erf", NARROW, [NARROW]),
        (86, "grad_input 16384x3072x768 float32 gelu_erf extra", "cublaslt:0", []),  # slow TF32
        (80, "forward 16384x3072x768 bfloat16 silu gated", "cublaslt:0", [NARROW, WIDE]),
        (80, "grad_input 16384x1152x768 bfloat16 silu extra gated", NARROW, [NARROW, WIDE]),
        (80, "forward 16384x3080x768 bfloat16 silu gated", "cublaslt:0", []),  # halves of 1540
        (80, "grad_input 16384x1152x768 bfloat16 silu dropout gated", "cublaslt:0", []),
        (90, "forward 16384x2304x768 float32 rotary:64", NARROW, [NARROW]),
        (80, "forward 16384x2304x768 bfloat16 norm rotary:64", "cublaslt:0", []),
        (80, "grad_input 16384x3076x768 float16 gelu_erf extra", "cublaslt:0", []),
        (80, "grad_input 16384x3072x768 float16", "cublaslt:0", []),
    ],
)
def test_when_a_product_is_fused_on_mma(capability, name, default, offered, monkeypatch):
    device, product = DryBackend(capability, monkeypatch)._gpu, Product.parse(name)
    assert default_kernel(device.properties, product) == default
    assert candidates(device, product) == [*offered, "cublaslt:0"]


@pytest.mark.parametrize(
    ("name", "default"),
    [
        ("grad_input 640x384x1536 bfloat16 add", "hopper:64x64"),
        ("grad_input 1024x768x3072 bfloat16 add", "cublaslt:0"),
        ("forward 640x384x1536 bfloat16", "cublaslt:0"),
    ],
)
def test_a_small_product_beside_a_weight_gradient_is_ours(name, default):
    assert default_kernel(Properties(0, "", 90, 132, 90), Product.parse(name)) == default


def test_plain_tf32_is_left_to_cublaslt():
    product = Product.parse("forward 16384x3072x768 float32 bias gelu_erf")
    assert default_kernel(Properties(0, "", 80, 108, 80, allow_tf32=True), product) == "cublaslt:0"


@pytest.fixture(params=linear_hopper.TILES, ids=str)
def each_tile(request, cuda, monkeypatch):
    """Products run in this tile if they can. With four blocks, each takes many."""
    if cuda._gpu.properties.family != HOPPER:
        pytest.skip("These kernels run only on Hopper")
    tile, properties = request.param, cuda._gpu.properties._replace(multiprocessors=4)
    monkeypatch.setattr(cuda._gpu, "properties", properties)

    def kernel(_, product):
        return str(tile) if tile in linear_hopper.tiles(properties, product) else "cublaslt:0"

    monkeypatch.setattr(linear, "default_kernel", kernel)


def gate_case(rows, hidden, inner):
    def case(rig):
        x, bias, given = rig.normal(rows, hidden), rig.normal(2 * inner), rig.normal(rows, 2 * inner)
        up, down = (rig.normal(*s, scale=hidden**-0.5) for s in ((2 * inner, hidden), (hidden, inner)))
        pre, dpre = (rig.output(name, rows, 2 * inner) for name in ("pre", "dpre"))
        out, rebuilt = (rig.output(name, rows, inner) for name in ("out", "rebuilt"))
        with rig.row_operations(rows, hidden, 2 * inner, ["gated"]) as ops:
            ops.linear_gated(x, up, bias, "silu", None, pre, out)
            ops.linear_grad_gated(x, down, given, "silu", None, dpre, None, False, rebuilt)

    return case


def rotary_case(head, normed):
    """Three heads of q and one of k, so that tiles straddle the thirds."""
    rows, hidden = 901, 200

    def case(rig):
        spec = Attention(rig.indices([0, 1, rows]), rows, 3, group=3, rotary=rig.rotary([1, rows - 1], head))
        x, weight = rig.normal(rows, hidden), rig.normal(5 * head, hidden, scale=hidden**-0.5)
        norm = HeadNorm(*(rig.normal(head, mean=1, scale=0.3) for _ in "qk"), 0.1) if normed else None
        qkv, kept = rig.output("qkv", rows, 5 * head), rig.output("kept", rows, 4 * head) if normed else None
        with rig.operations(Extent(rows, 2, rows, hidden, 3, 1, rig.dtype, head, FEATURES)) as ops:
            ops.linear_rotary(x, weight, rig.normal(5 * head), spec, qkv, norm, kept)

    return case


gate_sizes = pytest.mark.parametrize("size", [(1, 8, 8), (901, 200, 488)], ids=str)


@pytest.mark.gpu
@gate_sizes
def test_gates_in_every_tile(cuda, each_tile, size):
    conform(cuda, np.dtype(np.float16), gate_case(*size))


@pytest.mark.gpu
@gate_sizes
def test_gates_in_every_mma_tile(each_mma_tile, size):
    conform(*each_mma_tile, gate_case(*size))


@pytest.mark.gpu
@pytest.mark.parametrize(("head", "normed"), [(64, False), (32, True), (48, False)])
def test_rotary_in_every_tile(cuda, each_tile, head, normed):
    conform(cuda, np.dtype(np.float16), rotary_case(head, normed))


@pytest.mark.gpu
@pytest.mark.parametrize("head", [16, 64])
def test_rotary_in_every_mma_tile(each_mma_tile, head):
    conform(*each_mma_tile, rotary_case(head, normed=False))


@pytest.mark.gpu
def test_gated_and_rotary_products_are_tuned(cuda):
    layers = NewerLayers(cuda, "float16", [100], 2)
    times = cuda.tune(lambda: (layers.gated("silu"), layers.turned_product(normed=True, group=2)))
    assert sorted(name.split()[-1] for name in times) == ["gated", "gated", "rotary:64"]
    assert cuda.product_kernels().keys() == times.keys()


def layer_step(backend):
    layer = TransformerLayer(LayerConfig(64, 2), backend, "float16")
    x = backend.asarray(np.random.default_rng(0).standard_normal((2, 100, 64)), "float16")

    def step():
        layer.passes = 0  # the same dropout each time
        layer.forward(x)
        return backend.to_numpy(layer.backward(x))

    return step


@pytest.mark.gpu
def test_tuned_choices_are_stored_and_used(cuda):
    step = layer_step(cuda)
    before, times = step(), cuda.tune(step)
    chosen = cuda.product_kernels()
    assert len(times) == 12 and chosen.keys() == times.keys()
    assert all(times[p][kernel] <= min(times[p].values()) / 0.97 for p, kernel in chosen.items())
    assert json.loads(cuda._gpu.choices.path.read_text()) == chosen
    assert {f"{p} [{kernel}]" for p, kernel in chosen.items()} <= {k.kernel for k in cuda.time_kernels(step)}
    assert_close("dx", step(), before.astype(np.float64), 2e-3)


@pytest.mark.gpu
def test_pinning(cuda):
    step = layer_step(cuda)
    cuda.pin_product(FUSED, "cublaslt:0")
    assert {f"{FUSED} [cublaslt:0]", "activation"} <= {k.kernel for k in cuda.time_kernels(step)}
    with pytest.raises(ValueError, match="kernel: got 'fastest'"):
        cuda.pin_product(FUSED, "fastest")
    assert cuda.product_kernels() == {FUSED: "cublaslt:0"}
    cuda.pin_product(FUSED, None)
    assert cuda.product_kernels() == {}


@pytest.mark.gpu
def test_a_wrong_winner_is_not_stored(cuda, monkeypatch):
    real = tuner.run

    def swapped(block, product, kernel, x):
        real(block, product, kernel, x if product.dtype == "float32" else x._replace(bias=x.a))

    monkeypatch.setattr(tuner, "run", swapped)
    with pytest.raises(RuntimeError, match="wrong result"):
        cuda.tune(layer_step(cuda))
    assert cuda.product_kernels() == {}


@pytest.mark.gpu
def test_tf32_is_opt_in(cuda, monkeypatch):
    x = np.random.default_rng(0).standard_normal((512, 512), np.float32)
    a, out, scratch = cuda.asarray(x), cuda.empty(x.shape), cuda.empty(40 << 20, np.uint8)
    errors = []
    for setting in ("", "1"):
        monkeypatch.setenv("RAWKERNELS_TF32", setting)
        with CudaBackend(open_device(0)).operations(scratch) as ops:
            ops.linear(a, a, None, out)
        errors.append(np.abs(cuda.to_numpy(out) - x.astype(float) @ x.T).max())
    assert errors[0] < 2e-3 < errors[1] < 1


@pytest.mark.gpu
def test_tune_takes_the_fp8_products_of_a_step(cuda):
    needs_fp8(cuda)
    tuning = tune(TransformerLayer(LayerConfig(64, 2, 128, fp8=True), cuda, "bfloat16"), 2, 128)
    kinds = {name.split()[0] for name in tuning.chosen if name.endswith(" fp8")}
    assert kinds == {"forward", "grad_input", "grad_weight"}
