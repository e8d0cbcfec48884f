"""`abreast chat`, `abreast eval` and `abreast export`: from their flags to `abreast.trained`, and what they print."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text
from safetensors import SafetensorError

from abreast import trained
from abreast.cli import models
from abreast.cli.arguments import (
    ChatArguments,
    ExportArguments,
    LoadArguments,
    ModelArguments,
    TaskArguments,
    field_types,
)
from abreast.cli.errors import as_input_error, print_error
from abreast.cli.job import Job
from abreast.cli.launch import choose_launcher
from abreast.cli.train import configure_logging, load_inputs, locate_reward_errors
from abreast.errors import InputError
from abreast.log import count, escape_controls, logger
from abreast.ranks import world
from abreast.trained.evaluation import SETTINGS
from abreast.trained.saved import SavedModel

# What transformers, peft and lm-eval raise for files or settings that they cannot use.
_LOADING_ERRORS = (ValueError, OSError, ImportError, SafetensorError)


def run_export(run: str, args: ExportArguments) -> None:
    if not args.output_dir:
        raise InputError("export needs a folder to write. Add --output_dir.")
    configure_logging(verbose=True)
    with _working_on(run, "exported"):
        result = trained.export(
            run,
            args.output_dir,
            format=args.format,
            dtype=args.dtype,
            quantize=args.quantize,
            llama_cpp=args.llama_cpp,
            check=args.check,
            model_init_kwargs=_init_kwargs(args),
        )
    checked = "It was not checked."
    if result.kl is not None:
        checked = f"Its predictions are {result.kl:.1e} nats a token from the trained model's."
    print(f"Wrote {result.path}. {checked}")


@contextmanager
def _working_on(run: str, participle: str) -> Iterator[None]:
    """Standard output is for the result, and libraries and reward functions may print."""
    with as_input_error(f"{run} cannot be {participle}", *_LOADING_ERRORS), redirect_stdout(sys.stderr):
        yield


def _init_kwargs(args: LoadArguments, dtype: str | None = None) -> dict[str, object]:
    flags = {name: getattr(args, name) for name in field_types(LoadArguments) if name != "trust_remote_code"}
    return _model_init_kwargs(ModelArguments(**flags, dtype=dtype), {"trust_remote_code": args.trust_remote_code})


def _model_init_kwargs(args: ModelArguments, given: object) -> dict[str, object]:
    kwargs = models.merge_init_kwargs(args, given)
    if quantization_config := models.create_quantization_config(args, "eval"):
        kwargs["quantization_config"] = quantization_config
    return kwargs


# chat


def run_chat(run: str, args: ChatArguments) -> None:
    """Answer what is typed. If standard input is not a terminal, all of it is one prompt."""
    configure_logging(verbose=False)
    logger.setLevel(logging.WARNING)
    with _working_on(run, "loaded"):
        saved = [SavedModel.find(run, _init_kwargs(args, args.dtype))]
        if args.compare or args.base_model:
            saved.append(saved[0].find_base(args.base_model))
        prompt = None if sys.stdin.isatty() else _read_prompt()
        names = ("system", "as_chat", "max_completion_length", "temperature", "top_p", "top_k", "seed")
        settings = {name: getattr(args, name) for name in (*names, "chat_template_kwargs")}
        chats = [trained.Chat(model, **settings) for model in saved]
    for image in args.image or ():
        _attach(chats, image)
    if prompt is not None:
        _answer(chats, prompt)
        return

    with suppress(ImportError):
        import readline  # noqa: F401  # it gives `input` editing and a history
    print(f"Talking to {chats[0].name}. /reset starts anew, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.")
    with suppress(EOFError):
        while (prompt := input("\n> ").strip()) != "/exit":
            if prompt == "/reset":
                for chat in chats:
                    chat.reset()
            elif prompt.startswith("/image "):
                try:
                    _attach(chats, prompt.removeprefix("/image ").strip())
                except InputError as error:
                    print_error(error)
            elif prompt:
                _answer_or_forget(chats, prompt)


def _attach(chats: list[trained.Chat], path: str) -> None:
    for chat in chats:
        chat.attach(path)


def _read_prompt() -> str:
    with as_input_error("Standard input is not text", UnicodeDecodeError):
        prompt = sys.stdin.read().removeprefix("\ufeff").rstrip("\r\n")
    if not prompt.strip():
        raise InputError("Standard input is empty. Pipe a prompt in, or run chat in a terminal.")
    return prompt


def _answer_or_forget(chats: list[trained.Chat], prompt: str) -> None:
    """A turn that fails or is stopped leaves every conversation as it was."""
    histories = [chat.messages for chat in chats]
    try:
        _answer(chats, prompt)
    except (KeyboardInterrupt, InputError) as error:
        print()
        if isinstance(error, InputError):
            print_error(error)
        for chat, messages in zip(chats, histories, strict=True):
            chat.messages = messages


def _answer(chats: list[trained.Chat], prompt: str) -> None:
    if len(chats) > 1 and sys.stdout.isatty():
        _answer_side_by_side(chats, prompt)
    else:
        for chat in chats:
            if len(chats) > 1:
                print(f"--- {chat.name}")
            chat.send(prompt, lambda text: print(_for_screen(text), end="", flush=True))
            print()
    for chat in chats:
        if chat.truncated:
            logger.warning(f"The answer of {chat.name} was cut off. See --max_completion_length.")


def _answer_side_by_side(chats: list[trained.Chat], prompt: str) -> None:
    answers, table = [Text() for _ in chats], Table(box=box.MINIMAL, expand=True)
    for chat in chats:
        table.add_column(Text(chat.name), ratio=1, overflow="fold")
    table.add_row(*answers)
    with Live(table, refresh_per_second=10):
        for chat, answer in zip(chats, answers, strict=True):

            def show(text: str, answer: Text = answer) -> None:
                answer.append(_for_screen(text))

            chat.send(prompt, show)


def _for_screen(text: str) -> str:
    """A model's text must not steer a terminal. A file or a pipe gets it as it is."""
    return escape_controls(text, keep="\n\t") if sys.stdout.isatty() else text


# eval


def run_evaluation(job: Job, argv: list[str]) -> None:
    """If the job needs several processes, each parses the flags in `argv` again."""
    launcher = choose_launcher(job.launch, job.launcher_flags, use_cpu=job.use_cpu)
    configure_logging(verbose=launcher is None and os.environ.get("RANK", "0") == "0")
    run, args = job.model.model_name_or_path or "", job.evaluation
    init_kwargs = _model_init_kwargs(job.model, job.config.get("model_init_kwargs"))
    with redirect_stdout(sys.stderr):  # reward functions may print
        splits, reward_funcs = load_inputs(job, import_user_code=launcher is None)
    if launcher:
        SavedModel.find(run, init_kwargs)
        launcher.run(["eval", *argv])
        return

    assert splits.test is not None
    settings = {name: value for name, value in job.config.items() if name in SETTINGS}
    with _working_on(run, "evaluated"), locate_reward_errors(splits._replace(train=None)):
        evaluation = trained.evaluate(
            run,
            splits.test,
            reward_funcs,
            compare=args.compare,
            base_model=args.base_model,
            pass_threshold=args.pass_threshold,
            output_dir=job.config.get("output_dir"),
            **settings | {"model_init_kwargs": init_kwargs},
        )
    if world.rank() == 0:
        prompts, completions = (int(str(evaluation.settings[name])) for name in ("prompts", "num_generations"))
        print(f"{count(prompts, 'prompt')}, {count(completions, 'completion')} each. ", end="")
        print(f"A reward of {args.pass_threshold:g} or more passes.")
        _print_scores(evaluation)


def run_tasks(run: str, args: TaskArguments) -> None:
    configure_logging(verbose=True)
    with _working_on(run, "evaluated"):
        evaluation = trained.evaluate_tasks(
            run,
            [name for names in args.tasks or () for name in names.split(",")],
            include_path=args.include_path,
            num_fewshot=args.num_fewshot,
            limit=args.limit,
            as_chat=args.as_chat,
            batch_size=args.batch_size,
            compare=args.compare,
            base_model=args.base_model,
            output_dir=args.output_dir,
            model_init_kwargs=_init_kwargs(args, args.dtype),
        )
    _print_scores(evaluation)


def _print_scores(evaluation: trained.Evaluation) -> None:
    columns = {"model": evaluation.model, "base": evaluation.base_model, "difference": "difference"}
    columns = {key: name for key, name in columns.items() if any(getattr(s, key) for s in evaluation.scores.values())}
    table = Table(box=None, pad_edge=False, padding=(0, 2))
    for name in ("", *columns.values()):
        table.add_column(Text(escape_controls(name or "")), overflow="fold")
    for name, score in evaluation.scores.items():
        cells = (_format_estimate(getattr(score, key), signed=key == "difference") for key in columns)
        table.add_row(*(Text(escape_controls(cell)) for cell in (name, *cells)))
    Console(width=None if sys.stdout.isatty() else 200).print(table)
    print(f"In brackets: the 95% confidence interval. The samples are in {evaluation.output_dir}.")


def _format_estimate(estimate: trained.Estimate | None, *, signed: bool) -> str:
    if estimate is None:
        return "-"
    spec = f"{'+' * signed}.{3 if abs(estimate.mean) < 10 else 1}f"
    interval = "" if estimate.low is None else f" [{estimate.low:{spec}}, {estimate.high:{spec}}]"
    return f"{estimate.mean:{spec}}{interval}"
