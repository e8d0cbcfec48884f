"""Starting a job's processes through torchrun or accelerate. Each process runs the same command again."""

import argparse
import functools
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from accelerate.commands.launch import launch_command, launch_command_parser
from torch.distributed import run as torchrun  # noqa: TID251
from torch.distributed.elastic.multiprocessing.api import SignalException  # noqa: TID251
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError  # noqa: TID251

from abreast.cli.arguments import NAMED_CONFIGS, LaunchArguments
from abreast.cli.errors import as_input_error
from abreast.cli.flags import Flag, parse_value, read_yaml
from abreast.errors import InputError
from abreast.log import logger

LauncherName = Literal["torchrun", "accelerate"]

_LAUNCHED_VARIABLE = "ABREAST_LAUNCHED"  # tells launched processes how many they should be
_RANK_VARIABLES = ("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK")
_RESERVED_FLAGS = ("help", "module", "no_python", "run_path", "quiet")  # the command decides these itself
_RENDEZVOUS_PREFIXES = ("nnodes", "node_rank", "master_", "rdzv_")
_ENGINE_PREFIXES = {
    "fsdp": ("fsdp_",),
    "deepspeed": ("deepspeed_", "zero", "offload_", "gradient_clipping"),
    "megatron_lm": ("megatron_lm_",),
}


class Launcher(NamedTuple):
    """A launcher's entry point and its own arguments. `world_size` counts the processes on all machines."""

    main: Callable[[list[str]], None]
    arguments: list[str]
    world_size: int

    def run(self, argv: list[str]) -> None:
        """Run `abreast ARGV` in each process. If one fails, exit with its status: it has said why, if it could."""
        os.environ[_LAUNCHED_VARIABLE] = str(self.world_size)
        logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
        try:
            # -P keeps files in the working folder from shadowing modules.
            self.main([*self.arguments, "--no_python", sys.executable, "-u", "-P", "-m", "abreast", *argv])
        except SignalException as error:
            raise SystemExit(128 + error.sigval) from None
        except subprocess.CalledProcessError as error:
            raise SystemExit(error.returncode) from None
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            if failure.exitcode >= 0:
                raise SystemExit(failure.exitcode) from None
            signal_number = -failure.exitcode
            logger.error(f"Rank {rank} was ended by {signal.Signals(signal_number).name}.")
            raise SystemExit(128 + signal_number) from None
        finally:
            del os.environ[_LAUNCHED_VARIABLE]


def choose_launcher(
    args: LaunchArguments, flags: list[Flag], *, use_cpu: bool, dry_run: bool = False
) -> Launcher | None:
    """Return the launcher that `args` and the launchers' own `flags` ask for, or None to work in this process.

    A `dry_run` may plan for another machine, so it may ask for more devices than this one has.
    """
    launched = int(os.environ.get(_LAUNCHED_VARIABLE, "0"))
    if any(name in os.environ for name in _RANK_VARIABLES):
        if not launched:
            _refuse_second_launcher(args, flags)
        return None
    if launched:  # on a CPU, accelerate starts one process, however many its config asks for
        return _torchrun_launcher(launched, []) if launched > 1 else None

    if args.processes is not None and args.num_processes is not None:
        raise InputError("--processes and --num_processes both count the processes. Remove one of them.")
    for requested in (args.processes, args.num_processes):
        if requested is not None and requested < 1:
            raise InputError(f"--processes needs a whole number of at least 1, not {requested}.")
    num_devices = 0 if use_cpu or not torch.accelerator.is_available() else torch.accelerator.device_count()
    if args.accelerate_config or any(flag.name not in _actions("torchrun") for flag in flags):
        return _accelerate_launcher(args, flags, num_devices)

    if args.num_processes:
        local_size, remainder = divmod(args.num_processes, _num_nodes(flags))
        if remainder:
            raise InputError(
                f"--num_processes {args.num_processes} does not divide among the machines. "
                "Give --processes for this one."
            )
    else:
        local_size = args.processes or num_devices or 1
    if not dry_run and 0 < num_devices < local_size:
        raise InputError(f"--processes {local_size} needs a device for each, and this machine has {num_devices}.")
    return _torchrun_launcher(local_size, flags) if local_size > 1 or flags else None


def _refuse_second_launcher(args: LaunchArguments, flags: list[Flag]) -> None:
    """Under the user's own launcher, launch flags are refused, unless they repeat its number of processes."""
    names = []
    if args.processes is not None and str(args.processes) != os.getenv("LOCAL_WORLD_SIZE"):
        names.append("processes")
    if args.num_processes is not None and str(args.num_processes) != os.getenv("WORLD_SIZE"):
        names.append("num_processes")
    if args.accelerate_config:
        names.append("accelerate_config")
    names.extend(flag.name for flag in flags)
    if names:
        raise InputError(f"--{names[0]} is refused: a launcher has started this process already. Remove it.")


def _torchrun_launcher(local_size: int, flags: list[Flag]) -> Launcher:
    def main(arguments: list[str]) -> None:
        # torchrun would give each process one thread, however many cores stood idle.
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // local_size)))
        if ":" in str(_parse_flags("torchrun", flags).nnodes):
            # With a shared store, torchrun never tells a host that joins late where to connect.
            os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
        torchrun.main(arguments)

    arguments = [f"--nproc_per_node={local_size}"]
    if not any(flag.name.startswith(_RENDEZVOUS_PREFIXES) for flag in flags):
        arguments.append("--standalone")
    return Launcher(main, arguments + _format_flags("torchrun", flags), local_size * _num_nodes(flags))


def _num_nodes(flags: list[Flag]) -> int:
    """Return torchrun's `--nnodes`, or the upper end of a range such as `1:4`."""
    maximum = str(_parse_flags("torchrun", flags).nnodes).rpartition(":")[2]
    return max(1, int(maximum)) if maximum.isdecimal() else 1


def _accelerate_launcher(args: LaunchArguments, flags: list[Flag], num_devices: int) -> Launcher:
    def main(arguments: list[str]) -> None:
        with as_input_error("accelerate refuses to launch", ValueError, ImportError):
            launch_command(_parse_arguments("accelerate", arguments))

    arguments = _format_flags("accelerate", flags)
    file = args.accelerate_config
    if file and not Path(file).is_file():
        raise InputError(f"--accelerate_config: there is no file {file}. Give one, or {', '.join(NAMED_CONFIGS)}.")
    config = {flag.name: flag for flag in read_yaml(Path(file))} if file else {}
    config_engine = str(config["distributed_type"].values[0]) if "distributed_type" in config else ""
    _refuse_ignored_flags(flags, config_engine)

    counts = {name: parse_value(config[name], int) for name in ("num_machines", "num_processes") if name in config}
    num_machines = _parse_flags("accelerate", flags).num_machines or counts.get("num_machines", 1)
    if args.processes:
        world_size = args.processes * num_machines
    else:
        world_size = args.num_processes or counts.get("num_processes") or (num_devices or 1) * num_machines
    file_arguments = [f"--config_file={file}"] if file else []
    return Launcher(main, [*file_arguments, f"--num_processes={world_size}", *arguments], world_size)


def _refuse_ignored_flags(flags: list[Flag], config_engine: str) -> None:
    """Refuse the flags that accelerate would accept, and nothing would then read."""
    engines = {flag.name.removeprefix("use_") for flag in flags if flag.name.startswith("use_")}
    engines.add(config_engine.lower())
    for flag in flags:
        if flag.name.startswith("dynamo_"):
            raise InputError(f"{flag.origin} is refused: abreast compiles by itself. Use --torch_compile.")
        for engine, prefixes in _ENGINE_PREFIXES.items():
            if flag.name.startswith(prefixes) and engine not in engines:
                raise InputError(f"{flag.origin} would have no effect without accelerate's --use_{engine}. Remove it.")


# The launchers' own flags, which their own parsers define


def launcher_flag_names() -> list[str]:
    return [*_actions("torchrun"), *_actions("accelerate")]


@functools.cache
def _parser(launcher: LauncherName) -> argparse.ArgumentParser:
    parser = torchrun.get_args_parser() if launcher == "torchrun" else launch_command_parser()
    parser.exit_on_error = False
    return parser


@functools.cache
def _actions(launcher: LauncherName) -> dict[str, argparse.Action]:
    options = [action for action in _parser(launcher)._actions if action.option_strings]
    return {action.dest: action for action in options if action.dest not in _RESERVED_FLAGS}


def _format_flags(launcher: LauncherName, flags: list[Flag]) -> list[str]:
    """Return `flags` as the launcher spells them."""
    arguments = []
    for flag in flags:
        action = _actions(launcher).get(flag.name)
        if action is None:
            raise InputError(f"{flag.origin} is for torchrun, and other flags ask for accelerate. Use one launcher.")
        option = max(action.option_strings, key=len)
        if action.nargs != 0:
            arguments.append(f"{option}={parse_value(flag, str)}")
        elif parse_value(flag, bool):
            arguments.append(option)
    return arguments


def _parse_flags(launcher: LauncherName, flags: list[Flag]) -> argparse.Namespace:
    return _parse_arguments(launcher, [*_format_flags(launcher, flags), "script"])


def _parse_arguments(launcher: LauncherName, arguments: list[str]) -> argparse.Namespace:
    try:
        return _parser(launcher).parse_args(arguments)
    except argparse.ArgumentError as error:
        raise InputError(f"{launcher}: {error}.") from None
