"""The CUDA back end with no GPU behind it: launchers run, and their launches are listed instead of queued."""

import itertools

import cupy
from cupy.cuda import runtime

from rawkernels._dtypes import as_dtype
from rawkernels.cuda import compiler
from rawkernels.cuda.attention import attention
from rawkernels.cuda.backend import CudaBackend
from rawkernels.cuda.block import Block
from rawkernels.cuda.device import Device, Properties
from rawkernels.cuda.kernel import source_text
from rawkernels.cuda.linear import linear_pipeline
from rawkernels.cuda.signature import Signature


class DryCublas:
    version = 0

    def algorithms(self, product):
        return 1

    def multiply(self, *arguments):
        pass


class DryKernel:
    def __init__(self, entry):
        compiler.check_constants(entry.variant, compiler.read_sources(entry.variant.source))
        self.signature = Signature(entry.function, source_text(entry.variant))

    def launch(self, grid, arguments, stream):
        assert 0 < grid[0] < 2**31 and 0 < grid[1] < 2**16
        self.signature.pack(arguments)


class DryDevice(Device):
    def __enter__(self):
        pass

    def __exit__(self, *error):
        pass

    def synchronize(self):
        pass

    def load(self, entries):
        self._kernels.update({entry: DryKernel(entry) for entry in entries})

    def compile_ahead(self, work):
        return False

    def capture(self, work):
        work()
        return type("Graph", (), {"launch": staticmethod(work)})


class DryBackend(CudaBackend):
    def __init__(self, capability, monkeypatch):
        properties = Properties(0, "no GPU", capability, 132, capability)
        super().__init__(DryDevice(properties, DryCublas()))
        self._addresses = itertools.count(1 << 40, 1 << 40)
        monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda device=-1: cupy.cuda.Stream.null)
        monkeypatch.setattr(Block, "_fork", lambda block: 1)
        for name in ("memcpyAsync", "memsetAsync"):
            monkeypatch.setattr(runtime, name, lambda *arguments: None)
        for module in (attention, linear_pipeline):
            monkeypatch.setattr(module, "tensor_map", lambda *arguments: bytes(128))

    def empty(self, shape, dtype="float32"):
        shape = tuple(shape) if hasattr(shape, "__len__") else (shape,)
        return self.wrap(next(self._addresses), shape, as_dtype(dtype), None)

    def upload(self, host, out):
        super().upload(host.reshape(-1)[:1], out.reshape(-1)[:1])

    @property
    def entries(self):
        return list(self._gpu._kernels)

    @property
    def variants(self):
        return {entry.variant for entry in self._gpu._kernels}
