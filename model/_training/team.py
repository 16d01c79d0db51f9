"""The ranks of a data-parallel run. A run that no launcher started is a team of one."""

import os
import time
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rawkernels._backend import Backend, BackendUnavailableError
from rawkernels._records import Array
from rawkernels._select import get_backend
from rawkernels.cuda import device_count

from .._api.train_step import GradientSum
from .._core.messages import InputError, report

T = TypeVar("T")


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

    def require_same(self, what: str, facts: dict[str, Any]) -> None:
        """Ranks that differ would sum unrelated gradients, or wait for steps that others never take."""
        everyones = self.gather(facts)
        for rank, theirs in enumerate(everyones):
            if names := ", ".join(name for name, value in everyones[0].items() if theirs.get(name) != value):
                raise InputError(f"all ranks need the same {what}, but 0 and {rank} differ in {names}")

    def abandon(self, error: BaseException) -> None:
        """This rank has failed. If there are others, which would wait for it for ever, the job ends here."""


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
                f"use the mpiexec that belongs to mpi4py's library, {MPI.get_vendor()[0]}, "
                "or the srun --mpi=... that it was built for"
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
        machine = self._world.Split_type(self._mpi.COMM_TYPE_SHARED)
        local_rank = int(machine.rank)
        machine.Free()
        if name in ("auto", "cuda") and (gpus := device_count()):
            name = f"cuda:{local_rank % gpus}"
        backend = get_backend(name)
        if backend.name == "cuda":
            _gpu(backend).use()  # or each rank would also take memory on GPU 0
        self.require_same("kind of device", {"--backend": backend.name})
        if backend.name == "cuda":
            # By its address: under Slurm, every rank may know its own GPU as number 0.
            require_own_gpus(self.gather((self._mpi.Get_processor_name(), _gpu(backend).pci_bus_id)))
        return backend

    def gradient_sum(self, backend: Backend) -> GradientSum:
        if backend.name != "cuda":
            return _HostSum(backend, self._world, self._mpi.IN_PLACE)
        return nccl_sum(self, backend)

    def abandon(self, error: BaseException) -> None:
        # Not at exit: a caller may go on, and freeing GPU memory waits for sums that will never end.
        interrupted = isinstance(error, KeyboardInterrupt)
        try:
            if not interrupted:
                report(error, f"rawkernels, rank {self.rank}")
                time.sleep(0.5)  # a launcher that is ending the job drops what it has not yet passed on
        finally:
            self._world.Abort(130 if interrupted else 1)


def require_own_gpus(places: list[tuple[str, str]]) -> None:
    """`places` has each rank's machine and the address of its GPU."""
    for rank, place in enumerate(places):
        if (first := places.index(place)) < rank:
            raise BackendUnavailableError(
                f"ranks {first} and {rank} share a GPU on {place[0]}; start one rank for each GPU "
                "(with srun, --gpus-per-node as large as --ntasks-per-node), and give --backend no number"
            )


def nccl_sum(team: Team, backend: Backend) -> GradientSum:
    from rawkernels.cuda.collective import NcclSum

    return NcclSum(_gpu(backend).id, team.rank, team.size, team.share)


def _gpu(backend: Backend) -> Any:
    import cupy

    return cupy.cuda.Device(int(backend.spec.partition(":")[2]))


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
    size = _first_number("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
    if not size:
        size = _first_number("SLURM_STEP_NUM_TASKS")  # a batch script has SLURM_NTASKS, yet is one process
        if size > 1 and not os.environ.keys() & {"PMIX_RANK", "PMI_RANK"}:
            raise _unconnected("srun", size, "srun --mpi=pmi2 (for Open MPI, --mpi=pmix) or mpiexec")
        if "TORCHELASTIC_RUN_ID" in os.environ and (copies := _first_number("WORLD_SIZE")) > 1:
            raise _unconnected("torchrun", copies, f"mpiexec -n {copies}")
    return MpiTeam(size) if size > 1 else Team()


def _first_number(*variables: str) -> int:
    return next((int(value) for name in variables if (value := os.environ.get(name))), 0)


def _unconnected(launcher: str, size: int, remedy: str) -> InputError:
    return InputError(
        f"{launcher} started {size} processes without MPI, so each would train alone; start one job with "
        f"{remedy}, or set PMI_SIZE=1 if they are meant to be separate runs"
    )
