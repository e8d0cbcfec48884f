"""Render a conversation with any chat template, and check that nothing of it is lost.

A template may drop or cut part of a conversation without an error. So `ChatRenderer.render` does this:

1. It brings the messages to the form that the template takes, which `template.py` finds out by trial.
2. It replaces each *piece* (a content, a reasoning, a tool call, a result) by a placeholder. Rendered, that gives a
   *skeleton*: the template's own text, in *gaps*, between the *slots* where the pieces go (`skeleton.py`).
3. From the skeleton it learns which pieces the template drops, how to put them back, and where each turn lies. That
   *layout* is cached, since it is the same for all conversations of one shape (`layout.py`).
4. It looks for each real piece in the real text, at its slot (`skeleton.Alignment`).
"""

from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from abreast.data.chat.layout import Layout, Shape
from abreast.data.chat.skeleton import Alignment, Kind, MissingPieceError, Outline, Span
from abreast.data.chat.template import PROBE_TOOL, PROBE_TOOL_NAME, Template
from abreast.data.fields import Messages, TemplateOptions, abbreviate, message_role
from abreast.errors import InputError
from abreast.log import logger

_CACHE_SIZE = 1024
_USE_ANOTHER_TEMPLATE = "Use a chat template that writes it (chat_template_path, or `tokenizer.chat_template`)"


class DroppedError(InputError):
    """The template has no way to write a piece. `loss` is the part of the message that says which."""

    def __init__(self, loss: str, remedy: str = "") -> None:  # unpickling passes only the whole message
        super().__init__(f"{loss}. {remedy}." if remedy else loss)
        self.loss = loss


@dataclass(frozen=True)
class Rendering:
    """A conversation's checked text, and where its parts are."""

    outline: Outline
    layout: Layout
    alignment: Alignment

    @property
    def text(self) -> str:
        return self.alignment.text

    @property
    def text_with_stop_token(self) -> str:
        """The text to train on. It has a stop token added, if the template leaves the last turn open."""
        return self.text + self.layout.missing_stop_token

    def prompt_text(self, prompt_length: int) -> str:
        """Return the text of the first `prompt_length` messages, with the generation prompt."""
        try:
            position, suffix = self.layout.prompt_end(prompt_length)
        except MissingPieceError as error:
            piece = _describe_piece(self.outline, error.piece)
            raise DroppedError(f"the chat template writes {piece} inside the prompt", _USE_ANOTHER_TEMPLATE) from None
        return self.text[: self.alignment.map_position(position)] + suffix

    def map_spans(self, spans: list[Span]) -> list[Span]:
        """Map spans of the skeleton to `text_with_stop_token`. One that reaches the end takes in an added token."""
        skeleton_end = len(self.layout.skeleton.text.rstrip())
        mapped = []
        for start, stop in spans:
            has_added_token = self.layout.missing_stop_token and stop >= skeleton_end
            end = len(self.text_with_stop_token) if has_added_token else self.alignment.map_position(stop)
            mapped.append((self.alignment.map_position(start), end))
        return mapped


class ChatRenderer:
    """Renders conversations with a tokenizer's chat templates, and caches what it learns about them."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._templates: dict[tuple[str, str], Template] = {}
        self._layouts: dict[tuple[Template, str, bool], Layout] = {}
        self._warned_of_tools = False

    def render(
        self, messages: Messages, trained: frozenset[int], options: TemplateOptions, add_generation_prompt: bool = False
    ) -> Rendering:
        """Render parsed messages, or raise `DroppedError` for a piece that the template cannot write.

        `trained` are the indices of the assistant's turns that must keep their reasoning.
        """
        template = self.get_template(options)
        messages = template.adapt(messages)
        text = template.render(messages, options, add_generation_prompt)
        try:
            text.encode()  # content is checked when it is parsed, but a template also writes roles, names and tools
        except UnicodeEncodeError as error:
            context = text[max(0, error.start - 20) : error.end]
            raise InputError(f"its conversation has a broken character, in {context!a}. Mend or remove it.") from None
        return self._check(text, template, messages, trained, options, add_generation_prompt)

    def get_template(self, options: TemplateOptions) -> Template:
        """Return the template that these options choose. It is tried with their switches, which change its text."""
        if not self._tokenizer.chat_template and "chat_template" not in options:
            raise InputError(
                "it is a conversation, but the tokenizer has no chat template. "
                "Set `tokenizer.chat_template`, or use plain text."
            )
        try:
            source = self._tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
        except ValueError as error:
            raise InputError(f"the tokenizer cannot choose a chat template: {error}") from None
        switches: TemplateOptions = {name: value for name, value in options.items() if isinstance(value, bool)}
        switches.pop("continue_final_message", None)
        has_tools = bool(options.get("tools"))
        key = source, f"{switches}{has_tools}"
        if key not in self._templates:
            if len(self._templates) >= _CACHE_SIZE:
                self._templates.clear()
            if has_tools:
                switches["tools"] = [PROBE_TOOL]
            self._templates[key] = Template(self._tokenizer, source, switches)
        return self._templates[key]

    def _check(
        self,
        text: str,
        template: Template,
        messages: Messages,
        trained: frozenset[int],
        options: TemplateOptions,
        add_generation_prompt: bool,
    ) -> Rendering:
        """Find each piece in `text`. If one is missing, try again with the trained turns hidden from the template."""
        outline = Outline(messages, trained)
        has_tools = bool(options.get("tools"))
        shape_options = options | {"tools": [PROBE_TOOL]} if has_tools else options  # one layout serves any tools
        shape_key = repr((outline.messages, sorted(trained), add_generation_prompt, options | {"tools": has_tools}))
        for hidden in (frozenset(), trained) if trained else (frozenset(),):
            key = template, shape_key, bool(hidden)
            if key not in self._layouts:
                shape = Shape(template, shape_options, outline.messages, outline.owners, outline.kinds, trained, hidden)
                self._cache_layout(key, Layout(shape, add_generation_prompt), has_tools)
            layout = self._layouts[key]
            if hidden and layout.dropped_piece is None:
                text = template.render(messages, options, add_generation_prompt, hidden)
            try:
                return Rendering(outline, layout, layout.align(text, outline))
            except MissingPieceError as error:
                missing = error.piece
        raise _dropped_error(outline, missing)

    def _cache_layout(self, key: tuple[Template, str, bool], layout: Layout, has_tools: bool) -> None:
        if len(self._layouts) >= _CACHE_SIZE:
            del self._layouts[next(iter(self._layouts))]
        self._layouts[key] = layout
        drops_tools = has_tools and layout.dropped_piece is None and PROBE_TOOL_NAME not in layout.skeleton.text
        if drops_tools and not self._warned_of_tools:
            self._warned_of_tools = True
            logger.warning(
                "The chat template does not write a row's 'tools', so the model is not told of them. "
                "Describe them in a system message, or use a template that writes them."
            )


def _describe_piece(outline: Outline, piece: int) -> str:
    if outline.kinds[piece] is Kind.ARGUMENTS_START:
        piece += 1  # the piece that holds the arguments
    owner = outline.owners[piece]
    message = outline.messages[owner]
    nouns = {Kind.CALL: "tool call", Kind.ARGUMENTS: "arguments", Kind.REASONING: "reasoning"}
    noun = nouns.get(outline.kinds[piece], "result" if message_role(message) == "tool" else "content")
    return f"the {noun} {abbreviate(outline.values[piece])} of message {owner + 1} ({message['role']:.40})"


def _dropped_error(outline: Outline, piece: int) -> DroppedError:
    message = outline.messages[outline.owners[piece]]
    role, kind = message_role(message), outline.kinds[piece]
    if kind is Kind.REASONING:
        advice = "put the reasoning into 'content' or remove it"
    elif kind is Kind.CALL and len(message["tool_calls"]) > 1 and outline.kinds[piece - 1] in (kind, Kind.ARGUMENTS):
        advice = "give each call a turn of its own"
    elif kind in (Kind.CALL, Kind.ARGUMENTS_START, Kind.ARGUMENTS) or role == "tool":
        advice = "write calls and results as the content of ordinary turns"
    elif "tool_calls" in message:
        advice = "remove the content from turns that call tools"
    elif role == "system":
        advice = "move its text to the user's message"
    elif role in ("user", "assistant"):
        advice = "mend the text"
    else:
        advice = "name the role user, assistant, system or tool"
    loss = f"the chat template drops {_describe_piece(outline, piece)}"
    return DroppedError(loss, f"{_USE_ANOTHER_TEMPLATE}, {advice}, or set skip_bad_rows")
