"""The `abreast` command: its subcommands, and where each is dispatched.

`--help` must not wait for torch, so a subcommand imports the module that does its work only once it runs. The flags of
a training method are the fields of its config, which takes seconds to import, so argparse hands those over unparsed.
"""

import argparse
import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from abreast.cli.arguments import (
    ChatArguments,
    CheckArguments,
    EvalArguments,
    ExportArguments,
    TaskArguments,
    format_flags,
    format_full_help,
)
from abreast.cli.errors import exit_with_error
from abreast.cli.methods import METHODS, Method
from abreast.errors import InputError, suggest
from abreast.guard import config as guard_config

_HELP_FLAGS = {"--help", "-h"}
_FULL_HELP_FLAGS = {"--help-all", "--help_all"}
_CHECK_HELP = f"""usage: abreast check METHOD FLAGS

METHOD is one of {", ".join(METHODS)}.

Show what a run would do, and train nothing: rows as the model will see them,
their lengths, what truncation would lose, the plan, an estimate of memory,
and what the rewards give. It takes the method's flags, and these:

  --rows N     how many rows to show (3)
  --samples N  how many prompts to complete and score (2)
  --json       print JSON, for scripts

example: abreast check sft --model_name_or_path gpt2 --dataset_name train.csv"""

_RUN_HELP = "RUN is a run's output_dir, a checkpoint, a model, an adapter or a hub name."
_CHAT_HELP = f"""usage: abreast chat RUN [FLAGS]

Talk to a model, or answer the prompt on standard input.
{_RUN_HELP}
"""
_EXPORT_HELP = f"""usage: abreast export RUN --output_dir DIR [FLAGS]

Merge any adapter, and write a plain model or a GGUF file.
{_RUN_HELP}
"""
_EVAL_HELP = f"""usage: abreast eval RUN --dataset_name DATA --reward NAME... [FLAGS]
       abreast eval RUN --tasks NAME... [FLAGS]

Sample and score completions, or run lm-eval's tasks. Compare with the base model.
{_RUN_HELP}

It takes grpo's flags for data, sampling, rewards and processes, also from the
--config that trained the model, and these:

  --num_generations           Completions for each prompt. Default: 8.
  --output_dir                A new or empty folder. By default RUN/eval-N.
{format_flags(EvalArguments, full=True)}

With --tasks, it takes these instead:
"""


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        args = _create_parser().parse_args(arguments)
        args.run(args)
    except InputError as error:
        exit_with_error(error)
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def _create_parser() -> argparse.ArgumentParser:
    parser = _Parser("abreast", description="Post-train language models.", epilog="Each command has its own --help.")
    subcommands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_unparsed(name: str, help: str, run: Callable[[list[str]], None]) -> None:
        subcommand = subcommands.add_parser(name, help=help, add_help=False, prefix_chars="\0")
        subcommand.add_argument("argv", nargs=argparse.REMAINDER)
        subcommand.set_defaults(run=lambda args: run(args.argv))

    for method in METHODS.values():
        add_unparsed(method.name, method.summary, functools.partial(_train, method))
    add_unparsed("check", "show what a run would do, and train nothing", _check)
    add_unparsed("chat", "talk to a trained model", _chat)
    add_unparsed("eval", "score a model's completions, beside its base's", _evaluate)
    add_unparsed("export", "merge an adapter; write a plain model or a GGUF file", _export)

    report = subcommands.add_parser(
        "report",
        help="write a page of curves, times, completions and faults",
        description="Write one self-contained HTML page on runs, finished or not. Several runs are overlaid.",
        epilog="example: abreast report runs/baseline runs/longer -o compared.html",
    )
    report.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="a run's output folder, or a checkpoint")
    report.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: report.html, in DIR if there is only one"
    )
    report.set_defaults(run=_report)

    replay = subcommands.add_parser(
        "replay",
        help="compute a step again, and list its rows by loss",
        description="Compute one step of a run again, with the flags that its folder records. Nothing is written.",
        epilog="example: abreast replay out --step 120",
    )
    replay.add_argument("folder", type=Path, metavar="RUN", help="a run's output folder")
    replay.add_argument("--step", type=int, required=True, metavar="N", help="as the log counts them, from 1")
    replay.set_defaults(run=_replay)

    guard = subcommands.add_parser(
        "guard",
        help="run a torch.distributed job so that a hang ends in a report",
        description="Run a command with the guard in every Python process of it that imports torch.",
        epilog="example: abreast guard --timeout 120 torchrun --nproc-per-node 8 train.py",
    )
    guard_config.add_flags(guard)
    guard.add_argument("command", nargs=argparse.PARSER, metavar="COMMAND", help="the command and its arguments")
    guard.set_defaults(run=_guard)
    return parser


def _train(method: Method, argv: list[str]) -> None:
    if _FULL_HELP_FLAGS.intersection(argv):
        print(format_full_help(method))
    elif not argv or _HELP_FLAGS.intersection(argv):
        print(method.format_help())
    else:
        from abreast.cli.job import parse_job

        job = parse_job(method, argv)  # it sets the environment, so the slow imports come after it
        from abreast.cli.train import run_job

        run_job(job, argv)


def _check(argv: list[str]) -> None:
    if not argv or _HELP_FLAGS.intersection(argv) or argv == ["--help-all"]:
        print(_CHECK_HELP)
        return
    method = METHODS.get(argv[0])
    if method is None:
        hint = suggest(argv[0].lower(), METHODS, f"Use one of {', '.join(METHODS)}.")
        raise InputError(f"check needs a method first, not {argv[0]!r}.{hint}")
    if _FULL_HELP_FLAGS.intersection(argv):
        print(format_full_help(method, CheckArguments))
        return

    with contextlib.redirect_stdout(sys.stderr):  # libraries and reward functions may print
        from abreast.cli.job import parse_job

        job = parse_job(method, argv[1:], CheckArguments)  # it sets the environment, so the slow imports come after it
        from abreast.cli.check import check_job
        from abreast.cli.check_output import print_result

        result = check_job(job)
    if job.check.json:
        print(json.dumps(result, indent=2, allow_nan=False))
    else:
        print_result(result)


def _chat(argv: list[str]) -> None:
    if not _printed_help(argv, _CHAT_HELP, ChatArguments):
        from abreast.cli.job import parse_command

        run, args = parse_command("chat", argv, ChatArguments)
        from abreast.cli.after_training import run_chat

        run_chat(run, args)


def _evaluate(argv: list[str]) -> None:
    if not _printed_help(argv, _EVAL_HELP, TaskArguments):
        from abreast.cli.job import Job, parse_evaluation

        parsed = parse_evaluation(argv)  # it sets the environment, so the slow imports come after it
        from abreast.cli.after_training import run_evaluation, run_tasks

        if isinstance(parsed, Job):
            run_evaluation(parsed, argv)
        else:
            run_tasks(*parsed)


def _export(argv: list[str]) -> None:
    if not _printed_help(argv, _EXPORT_HELP, ExportArguments):
        from abreast.cli.job import parse_command

        run, args = parse_command("export", argv, ExportArguments)
        from abreast.cli.after_training import run_export

        run_export(run, args)


def _printed_help(argv: list[str], introduction: str, group: type) -> bool:
    full = not _FULL_HELP_FLAGS.isdisjoint(argv)
    if argv and not full and _HELP_FLAGS.isdisjoint(argv):
        return False
    print(introduction, format_flags(group, full=full), sep="\n")
    if not full:
        print("\n--help-all adds the flags that say how to load the model, such as --load_in_4bit.")
    return True


def _report(args: argparse.Namespace) -> None:
    from abreast.cli.report import write_report

    try:
        print(write_report(args.folders, args.output))
    except OSError as error:
        raise InputError(f"The report could not be made: {error}") from error


def _replay(args: argparse.Namespace) -> None:
    from abreast.cli.replay import replay_run

    print(replay_run(args.folder, args.step))


def _guard(args: argparse.Namespace) -> None:
    command = args.command[1:] if args.command[0] == "--" else args.command
    guard_config.export_flags(args)
    boot_dir = Path(guard_config.__file__).with_name("boot")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(boot_dir), os.environ.get("PYTHONPATH")]))
    try:
        os.execvp(command[0], command)  # so that signals and the exit status are the command's own
    except OSError as error:
        print(f"abreast guard: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


class _Parser(argparse.ArgumentParser):
    """Raises `InputError` for a bad command line, with a suggestion for a typo."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        namespace, unknown = super().parse_known_args(args, namespace)
        if unknown:
            hint = suggest(unknown[0].partition("=")[0], self._option_string_actions, f"See {self.prog} --help.")
            raise InputError(f"{self.prog} does not take {unknown[0]}.{hint}")
        return namespace, unknown

    def _check_value(self, action: argparse.Action, value: object) -> None:
        if action.choices is not None and value not in action.choices:
            choices = list(map(str, action.choices))
            hint = suggest(str(value).lower(), choices, f"Use one of {', '.join(choices)}.")
            raise InputError(f"{self.prog} does not know {value!r}.{hint}")
