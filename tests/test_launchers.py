"""Ranks on one machine share its memory, whichever launcher started them."""

import functools
import os
import re

import pytest
import torch

from ebbtide._launch.job import Job
from ebbtide._launch.outputs import own_suffix
from ebbtide._session import devices
from ebbtide._session.devices import resolve_device_budget
from ebbtide._system import ranks
from ebbtide._system.limits import resolve_budget, resolve_host_budget

GIB = 1 << 30


@pytest.fixture
def launch(monkeypatch):
    for name in list(os.environ):
        if re.match(r"(SLURM|OMPI|MV2|MPI|PMI|PALS|LOCAL|MASTER|WORLD|NODE)_|RANK", name):
            monkeypatch.delenv(name)

    def set_variables(text):
        for setting in text.split():
            monkeypatch.setenv(*setting.split("="))

    return set_variables


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ("", 1),
        ("LOCAL_WORLD_SIZE=4", 4),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=4 OMPI_COMM_WORLD_SIZE=16", 4),
        ("MV2_COMM_WORLD_LOCAL_SIZE=4", 4),
        ("MPI_LOCALNRANKS=4 PMI_SIZE=16", 4),
        ("PALS_LOCAL_SIZE=4", 4),
        ("SLURM_STEP_TASKS_PER_NODE=8 SLURM_NODEID=0", 8),
        ("SLURM_STEP_TASKS_PER_NODE=4(x3),2,8 SLURM_NODEID=2", 4),
        ("SLURM_STEP_TASKS_PER_NODE=4(x3),2,8 SLURM_NODEID=3", 2),
        ("SLURM_STEP_TASKS_PER_NODE=4(x3),2,8", 8),
        # A batch script with no srun, and an interactive shell.
        ("SLURM_TASKS_PER_NODE=8 SLURM_NTASKS_PER_NODE=8 SLURM_NODEID=0", 1),
        ("SLURM_TASKS_PER_NODE=8 SLURM_STEP_TASKS_PER_NODE=1 SLURM_NODEID=0", 1),
        # srun starts one torchrun, or one of mpirun's daemons, on each node.
        ("SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_NODEID=1 LOCAL_WORLD_SIZE=8", 8),
        ("SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_NODEID=1 OMPI_COMM_WORLD_LOCAL_SIZE=4", 4),
        # Lightning's own launcher, also inside a single task, and then on several machines.
        ("LOCAL_RANK=2 WORLD_SIZE=4 NODE_RANK=0 MASTER_ADDR=127.0.0.1", 4),
        ("SLURM_STEP_TASKS_PER_NODE=1 WORLD_SIZE=4 MASTER_ADDR=localhost", 4),
        ("LOCAL_WORLD_SIZE=4 LOCAL_RANK=2 WORLD_SIZE=16 MASTER_ADDR=node0", 4),
        ("WORLD_SIZE=16 RANK=3 MASTER_ADDR=node0", 1),
        ("SLURM_STEP_TASKS_PER_NODE=4(x", 1),
        ("SLURM_STEP_TASKS_PER_NODE=0 MPI_LOCALNRANKS=many", 1),
    ],
)
def test_automatic_budgets_are_shared_among_the_local_ranks(launch, tmp_path, variables, ranks):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text(f"MemTotal: {64 << 20} kB\nMemAvailable: {32 << 20} kB")
    launch(variables)
    assert resolve_host_budget("auto", root=tmp_path) == 16 * GIB // ranks
    assert resolve_budget("auto", root=tmp_path) == int(0.9 * (32 * GIB // ranks))


@pytest.mark.parametrize(
    ("variables", "share"), [("SLURM_STEP_TASKS_PER_NODE=8", 40), ("LOCAL_WORLD_SIZE=8", 5)]
)
def test_a_task_that_slurm_gave_one_gpu_does_not_share_it(launch, monkeypatch, variables, share):
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda _: (80 * GIB, 80 * GIB))
    launch(variables)
    assert resolve_device_budget("50%", torch.device("cuda:0")) == share * GIB


@pytest.mark.parametrize(
    ("launchers", "own", "installed", "sharers"),
    [
        (None, "3", 8, 1),
        (None, "3", -1, 1),
        (None, "3", 4, 2),
        (None, "0", 1, 8),
        ("4,5", "5", 8, 4),
        ("3", "3", 8, 8),
    ],
)
def test_ranks_that_each_see_one_gpu_share_it_only_if_there_are_too_few(
    launch, monkeypatch, tmp_path, launchers, own, installed, sharers
):
    visible = "" if launchers is None else f"CUDA_VISIBLE_DEVICES={launchers}"
    # The rank, its wrapper script, and torchrun.
    family = [("self", "LOCAL_RANK=3", 20), ("20", "LOCAL_RANK=3", 10), ("10", visible, 1)]
    for process, variable, parent in family:
        (folder := tmp_path / "proc" / process).mkdir(parents=True)
        (folder / "environ").write_text(f"HOME=/home/a\0{variable}\0")
        (folder / "status").write_text(f"PPid:\t{parent}\n")
    in_tree = functools.partial(ranks.launchers_devices, root=tmp_path)
    monkeypatch.setattr(devices, "launchers_devices", in_tree)
    monkeypatch.setattr(torch.cuda, "_raw_device_count_nvml", lambda: installed)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda _: (80 * GIB, 80 * GIB))
    launch(f"LOCAL_WORLD_SIZE=8 LOCAL_RANK=3 CUDA_VISIBLE_DEVICES={own}")
    assert resolve_device_budget("50%", torch.device("cuda:0")) == 40 * GIB // sharers


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ("SLURM_PROCID=0", "t.json"),
        ("SLURM_PROCID=3", "t.rank3.json"),
        ("SLURM_PROCID=1 OMPI_COMM_WORLD_RANK=5", "t.rank5.json"),
        ("SLURM_PROCID=0 LOCAL_RANK=1", "t.rank1.json"),
        ("PMI_RANK=2", "t.rank2.json"),
        ("SLURM_PROCID=1 RANK=0", "t.json"),
    ],
)
def test_each_rank_writes_a_trace_of_its_own(launch, variables, name):
    launch(variables)
    assert f"t{own_suffix(Job({}, '', root=os.getpid()))}.json" == name
