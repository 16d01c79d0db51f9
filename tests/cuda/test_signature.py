"""Arguments are packed where the compiler expects them."""

import re
import struct

import pytest

from rawkernels.cuda import compiler, signature
from rawkernels.cuda.optim.weight_codes import FP8_MATRIX
from rawkernels.cuda.signature import Signature

SOURCE = """
struct alignas(64) Blob { u8 bytes[64]; };
struct Inner { i64 wide; int narrow; DEVICE int twice() const { return 2 * narrow; } };
struct Outer {
    float x;  // a comment; with a semicolon
    Inner inner[2];
};
KERNEL __launch_bounds__(32 * 4, 1) example(int a, const T* b, const __grid_constant__ Outer c, Blob d) {}
"""


def test_layout():
    packed = Signature("example", SOURCE)
    packed.pack([-1, None, 0.5, 2**40, 3, 4, 5, b"hello"])
    assert packed.offsets == [0, 8, 16, 64]
    assert struct.unpack_from("iPfqiqi", packed.buffer) == (-1, 0, 0.5, 2**40, 3, 4, 5)
    assert packed.buffer[64:70] == b"hello\0"


@pytest.mark.parametrize("first", [2**31, 0.5])
def test_a_value_that_does_not_fit_names_its_kernel(first):
    with pytest.raises(ValueError, match="example: got a value that does not fit"):
        Signature("example", SOURCE).pack([first, 0, 0.5, 1, 1, 1, 1, b""])


def test_too_few_values_name_their_kernel():
    with pytest.raises(TypeError, match="example: got 1 values, expected 8"):
        Signature("example", SOURCE).pack([1])


def test_an_unknown_type_is_named():
    with pytest.raises(ValueError, match="double"):
        Signature("f", "KERNEL f(double x) {}")


def test_the_compiler_agrees_on_every_argument_struct():
    names = (
        "Fp8",
        "Fp8Matrix",
        "Dropout",
        "Divisor",
        "Attention",
        "Gradients",
        "Table",
        "Tables",
        "Update",
        "Sums",
        "Axes",
        "Product",
    )
    # NVRTC 12.4 leaves a thread that has compiled in the "C" locale.
    paths = sorted(
        compiler.source_folder().glob("*/*"), key=lambda path: (path.parent.name != "common", path)
    )
    text = "\n".join(path.read_text("utf-8") for path in paths)  # a name's first struct counts
    text = re.sub("//.*", "", text)
    lines = ['#include "common/common.cuh"', "struct TensorRow; struct Queries;"]
    for name in ("TensorMap", "Sum", "Rotary", *names):
        start, fields = re.search(
            rf"(struct (?:alignas\(\d+\) )?{name} \{{)(.*?)(?:DEVICE|\}})", text, re.S
        ).groups()
        codes, alignment = signature._fields(f"{name} x", text)
        size = struct.calcsize("".join(codes))
        lines += [
            f"{start}{fields}}};",
            f"static_assert(sizeof({name}) == {size} && alignof({name}) == {alignment});",
        ]
    lines.append(f"static_assert(sizeof(Fp8Matrix) == {FP8_MATRIX.itemsize});")
    texts = compiler.read_sources("upload") | {"common/upload.cu": "\n".join([*lines, "KERNEL f() {}"])}
    assert compiler.compile_sources(texts, ["-arch=sm_80", "-DELEMENT=f16"])[0]
