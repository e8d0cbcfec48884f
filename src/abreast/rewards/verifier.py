"""The program that `grader` starts: a line of JSON in, a line out, until its input ends."""

import json
import logging
import signal
import sys
from contextlib import redirect_stdout

import math_verify

# An answer must be marked as one, so that a completion earns nothing by mentioning many numbers.
_ANSWER_CONFIG = math_verify.LatexExtractionConfig(
    try_extract_without_anchor=False,
    boxed_match_priority=0,
    normalization_config=math_verify.LatexNormalizationConfig(units=True),
)


def compare(text: str, solutions: list[str]) -> tuple[float | None, str, str]:
    accepted = [parsed for solution in solutions for parsed in math_verify.parse(solution, parsing_timeout=None)]
    if not accepted:
        return None, "[unparseable]", "[skipped]"
    answer = math_verify.parse(text, [_ANSWER_CONFIG], extraction_mode="first_match", parsing_timeout=None)
    equal = math_verify.verify(accepted, answer, timeout_seconds=None)
    return float(equal), _format(accepted), _format(answer) if answer else "[unparseable]"


def _format(parsed: list[object]) -> str:
    try:
        return str(parsed)
    except (ValueError, RecursionError):  # thousands of digits, or of brackets
        return "[too long to show]"


def main() -> None:
    logging.disable(logging.WARNING)  # it warns that its own timeouts are off
    for request in sys.stdin:
        text, solutions, seconds = json.loads(request)
        # SIGPROF's default action ends the process, wherever it is.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        with redirect_stdout(sys.stderr):
            reply = compare(text, solutions)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
