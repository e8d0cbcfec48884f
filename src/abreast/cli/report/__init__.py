"""`abreast report DIR...`: one self-contained page on some runs. See docs/logs.md."""

import argparse
from pathlib import Path

from abreast.errors import InputError
from abreast.log import logger


def add_to(subcommands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subcommands.add_parser(
        "report",
        help="write a page of curves, times, completions and faults",
        description="Write one self-contained HTML page on runs, finished or not. Several runs are overlaid.",
        epilog="example: abreast report runs/baseline runs/longer -o compared.html",
    )
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="a run's output folder, or a checkpoint")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: report.html, in DIR if there is only one"
    )
    parser.set_defaults(run=run)


def run(flags: argparse.Namespace) -> None:
    try:
        print(write(flags.folders, flags.output))
    except OSError as error:
        raise InputError(f"The report could not be made: {error}") from error


def write(folders: list[Path], output: Path | None = None) -> Path:
    from . import page, summary

    runs = summary.of_all(folders)
    for remark in (remark for one in runs for remark in one["remarks"]):
        logger.warning(remark)
    output = output or (folders[0] if len(folders) == 1 else Path())
    output = output / "report.html" if output.is_dir() else output
    if output.suffix not in (".html", ".htm"):
        raise InputError(f"--output {output} is refused. Name a folder, or a file that ends in .html.")
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(page.render(runs), encoding="utf-8")
    return output
