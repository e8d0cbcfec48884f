"""An Ollama Modelfile. Ollama's templates are in Go's syntax, so one is made from what the chat template writes."""

import json
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from abreast.data.chat import ChatRenderer
from abreast.data.tokenizer import Encoder
from abreast.errors import InputError
from abreast.log import logger

_PLACEHOLDER = "zqplaceholder"


class Gaps(NamedTuple):
    """What a chat template writes around the messages' contents."""

    start: str  # before the first user message, if there is no system prompt
    before_system: str
    after_system: str
    before_answer: str  # of an earlier turn
    after_answer: str
    generation_prompt: str


def format_modelfile(gguf_file: str, tokenizer: PreTrainedTokenizerBase, stop_tokens: list[int]) -> str:
    lines = [f"FROM ./{gguf_file}"]
    if not tokenizer.chat_template:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    elif gaps := find_gaps(tokenizer):
        lines.append(f'TEMPLATE """{_go_template(gaps)}"""')
    else:
        logger.warning("The chat template does not write every turn alike, so the Modelfile has no TEMPLATE. Add one.")
    lines += [f'PARAMETER stop "{token}"' for token in tokenizer.convert_ids_to_tokens(stop_tokens) if token]
    lines.append("PARAMETER repeat_penalty 1")  # Ollama's default is 1.1, which the model was not trained with
    return "\n".join(lines) + "\n"


def find_gaps(tokenizer: PreTrainedTokenizerBase) -> Gaps | None:
    """None unless the same gaps give conversations of one, two and three turns."""
    template = ChatRenderer(tokenizer).get_template({})
    # Ollama adds the tokens that the tokenizer puts first.
    added = str(tokenizer.decode(Encoder(tokenizer).encode_text("").tolist()))

    def split(*roles: str) -> list[str]:
        messages = template.adapt([{"role": role, "content": _PLACEHOLDER} for role in roles])
        return template.render(messages, {}, add_generation_prompt=True).removeprefix(added).split(_PLACEHOLDER)

    try:
        start, before_answer, after_answer, generation_prompt = split("user", "assistant", "user")
        for turns in (0, 2):
            expected = [start, *[before_answer, after_answer] * turns, generation_prompt]
            if split(*["user", "assistant"] * turns, "user") != expected:
                return None
    except (InputError, ValueError):
        return None
    try:
        before_system, after_system, *rest = split("system", "user", "assistant", "user")
    except (InputError, ValueError):
        rest = []
    if len(rest) != 3:  # it takes no system prompt, so one goes before the user's text
        before_system, after_system = start, "\n\n"
    elif rest != [before_answer, after_answer, generation_prompt]:
        return None
    return Gaps(start, before_system, after_system, before_answer, after_answer, generation_prompt)


def _go_template(gaps: Gaps) -> str:
    """Each gap is a string literal, so nothing in it is read as syntax, and the template's own white space is cut."""
    text = Gaps(*(f"{{{{- {json.dumps(gap, ensure_ascii=False)} }}}}" for gap in gaps))
    lines = [
        "{{- if .System }}" + text.before_system + "{{ .System }}" + text.after_system,
        "{{- else }}" + text.start + "{{ end }}",
        "{{- range $index, $message := .Messages }}",
        "{{- $last := eq (len (slice $.Messages $index)) 1 }}",
        '{{- if eq .Role "user" }}{{ .Content }}',
        "{{- if $last }}" + text.generation_prompt + "{{ else }}" + text.before_answer + "{{ end }}",
        '{{- else if eq .Role "assistant" }}{{ .Content }}',
        "{{- if not $last }}" + text.after_answer + "{{ end }}",
        "{{- end }}",
        "{{- end }}",
    ]
    return "\n".join(lines)
