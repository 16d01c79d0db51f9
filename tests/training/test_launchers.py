"""Processes that a launcher starts together make one job, or say how to start one."""

import os

import pytest

from rawkernels import BackendUnavailableError
from rawkernels.model._core.messages import InputError
from rawkernels.model._training import team

SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_NTASKS": "4", "SLURM_PROCID": "1"}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "2"}


@pytest.fixture
def ranks(monkeypatch):
    """How many ranks are expected of MPI in an environment."""

    def ranks(environment):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", environment)
            patch.setattr(team, "MpiTeam", lambda size: size)
            joined = team.join_team()
        return getattr(joined, "size", joined)

    return ranks


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, 1),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, 1),  # a batch script
        (SRUN | {"SLURM_STEP_NUM_TASKS": "1"}, 1),
        (SRUN | {"PMI_SIZE": "1"}, 1),
        (SRUN | {"PMI_SIZE": "4"}, 4),
        (SRUN | {"PMIX_RANK": "1"}, 4),
        (SRUN | {"OMPI_COMM_WORLD_SIZE": "8"}, 8),  # mpiexec starts one task on each of four machines
        (TORCHRUN | {"WORLD_SIZE": "1"}, 1),
    ],
)
def test_the_launcher_says_how_many_ranks_there_are(ranks, environment, expected):
    assert ranks(environment) == expected


@pytest.mark.parametrize(("environment", "remedy"), [(SRUN, "srun --mpi=pmi2"), (TORCHRUN, "mpiexec -n 2")])
def test_processes_that_cannot_meet_do_not_train_alone(ranks, environment, remedy):
    with pytest.raises(InputError, match=f"each would train alone; start one job with {remedy}"):
        ranks(environment)


def test_ranks_may_not_share_a_card():
    team.require_own_gpus([("a", "0:1"), ("a", "0:2"), ("b", "0:1")])
    with pytest.raises(
        BackendUnavailableError, match="ranks 0 and 2 share a GPU on a; start one rank for each"
    ):
        team.require_own_gpus([("a", "0:1"), ("a", "0:2"), ("a", "0:1")])
