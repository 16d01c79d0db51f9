"""The ranks of a data-parallel run. A run that no launcher started is a team of one."""

import os
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rawkernels._backend import Backend
from rawkernels._records import Array
from rawkernels._select import BackendUnavailableError, get_backend

from .messages import InputError

T = TypeVar("T")


class GradientSum(Protocol):
    def reduce(self, values: Array) -> None:
        """Start to sum a finished part of the gradients over the ranks, in place."""

    def wait(self) -> None:
        """Order later work after the sums."""


class Team:
    rank, size = 0, 1

    def share(self, value: T) -> T:
        """Rank 0's `value`. No rank returns before rank 0 has called."""
        return value

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`."""
        return [value]

    def sum(self, values: ArrayLike) -> NDArray[np.float64]:
        return np.array(values, np.float64)

    def open_backend(self, name: str | Backend | None) -> Backend:
        return get_backend(name)

    def gradient_sum(self, backend: Backend) -> GradientSum | None:
        return None

    def abandon(self) -> None:
        """This rank has failed: when it exits, end the others, which would wait for it for ever."""


class MpiTeam(Team):
    def __init__(self, size: int) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError):  # the second if it finds no MPI library
            raise InputError("a run under mpiexec needs MPI for Python: pip install mpi4py mpich") from None
        self._mpi, self._world = MPI, MPI.COMM_WORLD
        self.rank, self.size = self._world.rank, self._world.size
        if self.size != size:
            raise InputError(
                f"the launcher started {size} ranks, but MPI sees {self.size}; "
                f"use the mpiexec that belongs to mpi4py's library, {MPI.get_vendor()[0]}"
            )

    def share(self, value: T) -> T:
        shared: T = self._world.bcast(value)
        return shared

    def gather(self, value: T) -> list[T]:
        return list(self._world.allgather(value))

    def sum(self, values: ArrayLike) -> NDArray[np.float64]:
        total = super().sum(values)
        self._world.Allreduce(self._mpi.IN_PLACE, total)
        return total

    def open_backend(self, name: str | Backend | None) -> Backend:
        """The ranks on one machine take its GPUs in turn, unless `name` says which."""
        name = name or os.environ.get("RAWKERNELS_BACKEND") or "auto"
        local_rank = int(self._world.Split_type(self._mpi.COMM_TYPE_SHARED).rank)
        if name in ("auto", "cuda") and (gpus := _cuda_devices()):
            name = f"cuda:{local_rank % gpus}"
        backend = get_backend(name)
        if len(kinds := set(self.gather(backend.name))) > 1:
            raise InputError(f"the ranks chose different back ends, {sorted(kinds)}; pass --backend")
        return backend

    def gradient_sum(self, backend: Backend) -> GradientSum:
        if backend.name != "cuda":
            return _HostSum(backend, self._world, self._mpi.IN_PLACE)
        place = (self._mpi.Get_processor_name(), os.environ.get("CUDA_VISIBLE_DEVICES"), backend.spec)
        if len(set(self.gather(place))) < self.size:
            raise BackendUnavailableError("two ranks share a GPU; start one rank for each GPU")
        return nccl_sum(self, backend)

    def abandon(self) -> None:
        from mpi4py.run import set_abort_status

        set_abort_status(1)


def nccl_sum(team: Team, backend: Backend) -> GradientSum:
    from rawkernels.cuda.collective import NcclSum

    return NcclSum(int(backend.spec.partition(":")[2]), team.rank, team.size, team.share)


class _HostSum:
    """MPI sums each part in host memory, once the backward pass is over."""

    def __init__(self, backend: Backend, world: Any, in_place: object) -> None:
        self._backend, self._world, self._in_place = backend, world, in_place
        self._parts: list[Array] = []

    def reduce(self, values: Array) -> None:
        self._parts.append(values)

    def wait(self) -> None:
        for values in self._parts:
            if isinstance(values, np.ndarray):
                self._world.Allreduce(self._in_place, values)
            else:
                host = self._backend.to_numpy(values)
                self._world.Allreduce(self._in_place, host)
                self._backend.upload(host, values)
        self._parts.clear()


def join_team() -> Team:
    """MPI is started only under a launcher that made several ranks."""
    size = int(os.environ.get("PMI_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE") or 1)
    if size == 1 and "PMIX_RANK" in os.environ:
        size = int(os.environ.get("SLURM_STEP_NUM_TASKS") or 1)
    return MpiTeam(size) if size > 1 else Team()


def _cuda_devices() -> int:
    try:
        import cupy

        return int(cupy.cuda.runtime.getDeviceCount())
    except (ImportError, RuntimeError):  # `get_backend` then explains what is missing
        return 0
