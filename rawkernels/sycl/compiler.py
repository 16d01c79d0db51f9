"""SYCL C++ to SPIR-V with the compiler inside Intel's runtime, so that no toolchain is installed.

`compileSYCL` is not a public interface, and a release that changes it could crash its caller. This
file is therefore run as a process of its own: `compiler.py LIBRARY SOURCE OUTPUT OPTION...`.
"""

import ctypes
import sys
from pathlib import Path

SOURCE_ERROR = 3  # the exit status when the compiler works and rejects the source

_SPIRV_FORMAT = 2
_SPIRV_MAGIC = (0x07230203).to_bytes(4, "little")


class _Span(ctypes.Structure):
    _fields_ = (("start", ctypes.c_void_p), ("count", ctypes.c_size_t))


class _Source(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("text", ctypes.c_char_p))


class _Image(ctypes.Structure):
    _fields_ = (("format", ctypes.c_uint32), ("address_bits", ctypes.c_uint64), ("binary", _Span))


class _Result(ctypes.Structure):
    _fields_ = (
        ("error", ctypes.c_int),
        ("images", _Span),
        ("options", ctypes.c_char_p),
        ("intermediate", _Span),
        ("log", ctypes.c_char_p),
        ("spare", ctypes.c_char * 256),  # in case a later release returns more
    )


def main(library: str, source: str, output: str, *options: str) -> int:
    compile_sycl = ctypes.CDLL(library).compileSYCL
    compile_sycl.argtypes = _Source, _Span, _Span, _Span, ctypes.c_bool, ctypes.c_uint32
    compile_sycl.restype = _Result
    arguments = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    result = compile_sycl(
        _Source(Path(source).name.encode(), Path(source).read_bytes()),
        _Span(),  # headers in memory
        _Span(ctypes.addressof(arguments), len(options)),
        _Span(),  # the result of an earlier run
        False,
        _SPIRV_FORMAT,
    )
    if result.error:
        print(result.log.decode(errors="replace"), file=sys.stderr)
        return SOURCE_ERROR
    if result.images.count != 1:
        sys.exit(f"it returned {result.images.count} modules, not one")
    binary = _Image.from_address(result.images.start).binary
    module = ctypes.string_at(binary.start, binary.count)
    if not module.startswith(_SPIRV_MAGIC):
        sys.exit("what it returned is not SPIR-V")
    Path(output).write_bytes(module)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
