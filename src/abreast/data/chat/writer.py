"""A conversation's text, checked: every piece is in it, or an error names the one that is not."""

from dataclasses import dataclass
from typing import Any

from abreast.data import fields
from abreast.data.chat.layout import Layout, Span
from abreast.data.chat.locate import Located, LostError
from abreast.data.chat.skeleton import ARGUMENTS, CALL, FIRST_KEY, REASONING, TOOL, TOOL_NAME, Outline
from abreast.data.chat.template import Options, Template
from abreast.data.conversation import role_of
from abreast.data.fields import Messages
from abreast.data.long_text import token_ids
from abreast.errors import InputError
from abreast.log import logger

_MOST_CACHED = 1024
_OTHER_TEMPLATE = "Use a chat template that writes it (chat_template_path, or `tokenizer.chat_template`)"


class DroppedError(InputError):
    """The template has no way to write a piece. `loss` says which."""

    def __init__(self, loss: str, remedy: str = "") -> None:
        super().__init__(f"{loss}. {remedy}." if remedy else loss)
        self.loss = loss


@dataclass(frozen=True)
class Written:
    """A conversation's text. Spans count its characters."""

    layout: Layout
    located: Located
    outline: Outline

    @property
    def text(self) -> str:
        return self.located.text

    @property
    def closed_text(self) -> str:
        """With a stop token at the end, where the template leaves the last turn open."""
        return self.located.text + self.layout.closing

    def prompt(self, count: int) -> str:
        """The text of the first `count` messages, up to where the assistant is to speak."""
        try:
            position, rest = self.layout.prompt(count)
        except LostError as lost:
            where = _describe(self.outline, lost.piece)
            raise DroppedError(f"the chat template writes {where} inside the prompt", _OTHER_TEMPLATE) from None
        return self.text[: self.located.place(position)] + rest

    def spans(self, spans: list[Span]) -> list[Span]:
        """The layout's spans in the closed text. One that reaches the end takes in the stop token there."""
        end, place, closing = len(self.layout.skeleton.text.rstrip()), self.located.place, self.layout.closing
        return [
            (place(start), len(self.closed_text) if closing and stop >= end else place(stop)) for start, stop in spans
        ]


class Writer:
    """Writes conversations with a tokenizer's chat templates, and remembers what it learns of them."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added = {n: one.content for n, one in tokenizer.added_tokens_decoder.items() if one.content.strip()}
        self._templates: dict[tuple[str, str], Template] = {}
        self._layouts: dict[tuple[Template, str, bool], Layout] = {}
        self._warned = False

    def write(self, messages: Messages, trained: frozenset[int], reply: bool, options: Options) -> Written:
        """`trained` are the numbers of the assistant's turns that must keep their reasoning."""
        template = self.template(options)
        messages = template.adapt(messages)
        return self._check(template.render(messages, reply, options), template, messages, trained, reply, options)

    def _check(
        self, text: str, template: Template, messages: Messages, trained: frozenset[int], reply: bool, options: Options
    ) -> Written:
        """Find each piece in `text`. Where one is missing, try again with what trained turns say hidden."""
        outline, tools = Outline(messages, trained), bool(options.get("tools"))
        general = options | {"tools": [TOOL]} if tools else options  # a shape is the same for any tools
        shape = repr((outline.marked, sorted(trained), reply, options | {"tools": tools}))
        for hide in (False, True)[: 1 + bool(trained)]:
            if not (layout := self._layouts.get((template, shape, hide))):
                layout = Layout(template, outline, trained, reply, general, hide)
                self._remember((template, shape, hide), layout, tools)
            try:
                if hide and layout.lost is None:
                    text = template.render(messages, reply, options, layout.hidden)
                return Written(layout, layout.locate(text, outline.values), outline)
            except LostError as error:
                lost = error.piece
        raise _dropped(outline, lost)

    def template(self, options: Options) -> Template:
        """The one that these options choose. It is tried with their switches, which may change what it writes."""
        if not self._tokenizer.chat_template and "chat_template" not in options:
            raise InputError(
                "it is a conversation, but the tokenizer has no chat template. "
                "Set `tokenizer.chat_template`, or use plain text."
            )
        try:
            source = self._tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
        except ValueError as error:
            raise InputError(f"the tokenizer cannot choose a chat template: {error}") from None
        switches: Options = {name: value for name, value in options.items() if isinstance(value, bool)}
        switches.pop("continue_final_message", None)
        key = source, f"{switches}{bool(options.get('tools'))}"
        if key not in self._templates:
            if len(self._templates) >= _MOST_CACHED:
                self._templates.clear()
            switches |= {"tools": [TOOL]} if options.get("tools") else {}
            self._templates[key] = Template(self._tokenizer, source, switches, self._markers)
        return self._templates[key]

    def _remember(self, key: tuple[Template, str, bool], layout: Layout, tools: bool) -> None:
        if len(self._layouts) >= _MOST_CACHED:
            del self._layouts[next(iter(self._layouts))]
        self._layouts[key] = layout
        if tools and layout.lost is None and TOOL_NAME not in layout.skeleton.text and not self._warned:
            self._warned = True
            logger.warning(
                "The chat template does not write a row's 'tools', so the model is not told of them. "
                "Describe them in a system message, or use a template that writes them."
            )

    def _markers(self, text: str) -> list[str]:
        return [self._added[token] for token in token_ids(self._tokenizer, text).tolist() if token in self._added]


def _describe(outline: Outline, piece: int) -> str:
    piece += outline.kinds[piece] == FIRST_KEY
    kind, owner = outline.kinds[piece], outline.owners[piece]
    role = outline.marked[owner]["role"]
    what = {CALL: "tool call", ARGUMENTS: "arguments", REASONING: "reasoning"}.get(kind)
    what = what or ("result" if role_of(role) == "tool" else "content")
    return f"the {what} {fields.sample(outline.values[piece])} of message {owner + 1} ({role:.40})"


def _dropped(outline: Outline, piece: int) -> DroppedError:
    message = outline.marked[outline.owners[piece]]
    role, kind = role_of(message["role"]), outline.kinds[piece]
    if kind == REASONING:
        other = "put the reasoning into 'content' or remove it"
    elif kind == CALL and len(message["tool_calls"]) > 1 and outline.kinds[piece - 1] in (CALL, ARGUMENTS):
        other = "give each call a turn of its own"
    elif kind in (CALL, FIRST_KEY, ARGUMENTS) or role == "tool":
        other = "write calls and results as the content of ordinary turns"
    elif "tool_calls" in message:
        other = "remove the content from turns that call tools"
    elif role == "system":
        other = "move its text to the user's message"
    else:
        other = "mend the text" if role in ("user", "assistant") else "name the role user, assistant, system or tool"
    return DroppedError(
        f"the chat template drops {_describe(outline, piece)}", f"{_OTHER_TEMPLATE}, {other}, or set skip_bad_rows"
    )
