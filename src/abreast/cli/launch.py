"""Starting a job's processes, through torchrun or accelerate. Each runs the same command again."""

import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from accelerate.commands.launch import launch_command
from torch.distributed import run  # noqa: TID251
from torch.distributed.elastic.multiprocessing.api import SignalException  # noqa: TID251
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError  # noqa: TID251

from abreast.cli.flags import launchers, values, words
from abreast.cli.job import Job
from abreast.cli.mistakes import blamed_on
from abreast.errors import InputError
from abreast.log import logger

# Set for the processes that are launched: how many they should be.
_LAUNCHED = "ABREAST_LAUNCHED"
_RANKS = ("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK")
_ENGINE_FLAGS = {
    "fsdp": ("fsdp_",),
    "deepspeed": ("deepspeed_", "zero", "offload_", "gradient_clipping"),
    "megatron_lm": ("megatron_lm_",),
}


class Launcher(NamedTuple):
    """`processes` counts those on all machines."""

    run: Callable[[list[str]], None]
    arguments: list[str]
    processes: int


def choose(job: Job, *, to_run: bool = True) -> Launcher | None:
    """None where this process is to do the work itself. A plan that is not `to_run` may be for another machine."""
    asked, launched = job.launch, int(os.environ.get(_LAUNCHED, "0"))
    if any(name in os.environ for name in _RANKS):
        if not launched:
            _refuse_a_second_launcher(job)
        return None
    if launched:  # on a CPU, accelerate starts one process, however many its config asks for
        return _with_torchrun(launched, []) if launched > 1 else None
    if asked.processes is not None and asked.num_processes is not None:
        raise InputError("--processes and --num_processes both count the processes. Remove one of them.")
    wanted = asked.num_processes if asked.processes is None else asked.processes
    if wanted is not None and wanted < 1:
        raise InputError(f"--processes needs a whole number of at least 1, not {wanted}.")
    if asked.accelerate_config or any(flag.name not in launchers.actions("torchrun") for flag in job.launcher):
        return _with_accelerate(job)
    here, left = (
        divmod(wanted, 1 if asked.processes else _machines(job.launcher)) if wanted else (_devices(job) or 1, 0)
    )
    if left:
        raise InputError(f"--num_processes {wanted} does not divide among the machines. Give --processes for this one.")
    if to_run and 0 < _devices(job) < here:
        raise InputError(f"--processes {here} needs a device for each, and this machine has {_devices(job)}.")
    return _with_torchrun(here, job.launcher) if here > 1 or job.launcher else None


def start(launcher: Launcher, command: list[str]) -> None:
    """Run `abreast` with these words in each process, and end as they do. They have said why, if they could."""
    os.environ[_LAUNCHED] = str(launcher.processes)
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    try:
        # -P keeps the working folder's files from standing in for modules.
        launcher.run([*launcher.arguments, "--no_python", sys.executable, "-u", "-P", "-m", "abreast", *command])
    except SignalException as stop:
        raise SystemExit(128 + stop.sigval) from None
    except subprocess.CalledProcessError as failure:
        raise SystemExit(failure.returncode) from None
    except ChildFailedError as failures:
        rank, first = failures.get_first_failure()
        if first.exitcode < 0:
            logger.error(f"Rank {rank} was ended by {signal.Signals(-first.exitcode).name}.")
        raise SystemExit(128 - first.exitcode if first.exitcode < 0 else first.exitcode) from None
    finally:
        del os.environ[_LAUNCHED]


def _with_torchrun(here: int, given: list[words.Given]) -> Launcher:
    def launch(arguments: list[str]) -> None:
        # torchrun would give each process one thread, however many cores stood idle.
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // here)))
        run.main(arguments)

    meets_others = any(flag.name.startswith(("nnodes", "node_rank", "master_", "rdzv_")) for flag in given)
    arguments = [
        f"--nproc_per_node={here}",
        *["--standalone"] * (not meets_others),
        *launchers.arguments("torchrun", given),
    ]
    return Launcher(launch, arguments, here * _machines(given))


def _machines(given: list[words.Given]) -> int:
    most = str(launchers.parsed("torchrun", launchers.arguments("torchrun", given)).nnodes).rpartition(":")[2]
    return int(most) if most.isdecimal() and int(most) else 1


def _with_accelerate(job: Job) -> Launcher:
    def launch(arguments: list[str]) -> None:
        with blamed_on("accelerate refuses to launch", ValueError, ImportError):
            launch_command(launchers.parser("accelerate").parse_args(arguments))

    file, arguments = job.launch.accelerate_config, launchers.arguments("accelerate", job.launcher)
    if file and not Path(file).is_file():
        raise InputError(f"--accelerate_config: there is no file {file}. Give one, or use --fsdp or --deepspeed.")
    saved = {flag.name: flag for flag in words.from_yaml(Path(file))} if file else {}
    _refuse_idle_flags(job.launcher, str(saved["distributed_type"].values[0]) if "distributed_type" in saved else "")
    counts = {name: values.read(saved[name], int) for name in ("num_machines", "num_processes") if name in saved}
    machines = launchers.parsed("accelerate", arguments).num_machines or counts.get("num_machines", 1)
    total = (job.launch.processes or 0) * machines or job.launch.num_processes or counts.get("num_processes")
    total = total or (_devices(job) or 1) * machines
    return Launcher(launch, [*[f"--config_file={file}"] * bool(file), f"--num_processes={total}", *arguments], total)


def _refuse_idle_flags(given: list[words.Given], saved_engine: str) -> None:
    """accelerate takes these, and then nothing reads them."""
    on = {saved_engine.lower(), *(flag.name.removeprefix("use_") for flag in given if flag.name.startswith("use_"))}
    for flag in given:
        if flag.name.startswith("dynamo_"):
            raise InputError(f"{flag.origin} is refused: abreast compiles by itself. Use --torch_compile.")
        engine = next((name for name, starts in _ENGINE_FLAGS.items() if flag.name.startswith(starts)), None)
        if engine and engine not in on:
            raise InputError(f"{flag.origin} would have no effect without accelerate's --use_{engine}. Remove it.")


def _devices(job: Job) -> int:
    return 0 if job.config.get("use_cpu") or not torch.accelerator.is_available() else torch.accelerator.device_count()


def _refuse_a_second_launcher(job: Job) -> None:
    counts = {"processes": "LOCAL_WORLD_SIZE", "num_processes": "WORLD_SIZE"}
    given = [name for name, size in counts.items() if str(getattr(job.launch, name)) not in ("None", os.getenv(size))]
    given += ["accelerate_config"] * bool(job.launch.accelerate_config) + [flag.name for flag in job.launcher]
    if given:
        raise InputError(f"--{given[0]} is refused: a launcher has started this process already. Remove it.")
