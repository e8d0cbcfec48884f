"""One chat template: the form of messages that it takes, and the tokens that end its turns.

Both are found by rendering small probe conversations. No template is known by name.
"""

import itertools
import json
import re
from functools import cached_property
from typing import Literal, NamedTuple, cast

import jinja2
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from abreast.data import fields
from abreast.data.chat.skeleton import END_THINK, THINK, Outline, Skeleton, Span, placeholder
from abreast.data.fields import NATIVE_ROLES, Message, Messages, TemplateOptions, canonical_role, message_role
from abreast.data.images import MARK
from abreast.errors import InputError

_TEMPLATE_ERRORS = (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError)
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_QUOTED_KEYWORD = re.compile(r"""["'](<[^\s"'<>]{2,40}>|/\w{3,40})["']""")
_HIDDEN = "\ue000"  # a private-use character, which no template adds or trims

PROBE_TOOL_NAME = "zq_tool"
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "A."}}, "required": ["a"]}
_PROBE_FUNCTION = {"name": PROBE_TOOL_NAME, "description": "A tool.", "parameters": _PARAMETERS}
PROBE_TOOL = {"type": "function", "function": _PROBE_FUNCTION}
_CALL: Message = {"type": "function", "function": {"name": "a", "arguments": {"a": 1}}}
_USER: Message = {"role": "user", "content": "a"}
_ANSWER: Message = {"role": "assistant", "content": "a"}
_CALLER: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT: Message = {"role": "tool", "content": "a"}


class CallFormat(NamedTuple):
    """How a template wants tool calls.

    Attributes:
        arguments: Whether as a dict, as JSON text, or as either.
        flat: Whether name and arguments have no `function` around them.
        null_content: Whether a turn that only calls must have None for its content, and not an empty text.
    """

    arguments: Literal["dict", "text", "either"] = "dict"
    flat: bool = False
    null_content: bool = False


class StopTokens(NamedTuple):
    """The tokens that end an answer, and a turn that calls tools. `all` also has any other that ends a turn."""

    answer: str = ""
    call: str = ""
    all: tuple[str, ...] = ()


class Template:
    """The Jinja template `source`, which is probed with `probe_options`.

    Attributes:
        keywords: Matches what the template may look for in a text and take out: a tag, or a switch like /no_think.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, source: str, probe_options: TemplateOptions) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._probe_options = probe_options
        self.has_generation_tags = bool(_GENERATION_TAG.search(source))
        keywords = sorted(set(_QUOTED_KEYWORD.findall(source)))
        self.keywords = re.compile("|".join(map(re.escape, keywords)) or "(?!)")
        self._has_think_tags = THINK in source or END_THINK in source
        self._role_names = {name: self._find_role_name(name) for name in ("tool", *NATIVE_ROLES)}
        self._separators: dict[str, str] = {}
        self._needs_parts = not self._writes_content(as_parts=False) and self._writes_content(as_parts=True)

    def adapt(self, messages: Messages) -> Messages:
        """Return parsed messages with each content as one text, the template's roles, and ids where it needs them."""
        if all(map(self._is_plain, messages)):
            return messages
        adapted = [self._adapt_message(message) for message in messages]
        most_calls = max(len(message.get("tool_calls", ())) for message in messages)
        add_names = most_calls > 0 and self._needs_result_names
        return _link_results(adapted, add_names=add_names) if add_names or most_calls > 1 else adapted

    def render(
        self,
        messages: Messages,
        options: TemplateOptions,
        add_generation_prompt: bool = False,
        hidden: frozenset[int] = frozenset(),
    ) -> str:
        """Render adapted messages. Those at the indices `hidden` get their content afterwards, so it cannot be cut."""
        messages = list(messages)
        contents = {}
        for index in hidden.intersection(range(len(messages))):
            message = messages[index] = dict(messages[index])
            if content := self._inline_reasoning(message):
                contents[str(index)] = content
                message["content"] = f"{_HIDDEN}{index}{_HIDDEN}"
        text = self._apply(self._format(messages), self._format_tools(options), add_generation_prompt)
        if contents:
            text = re.sub(rf"{_HIDDEN}(\d+){_HIDDEN}", lambda match: contents.get(match[1], match[0]), text)
        return text

    def generation_spans(self, messages: Messages, options: TemplateOptions) -> list[Span]:
        """Return the spans of the rendered text that the template marks with `{% generation %}`."""
        variables = {**self._tokenizer.special_tokens_map, **options, "chat_template": self._source}
        output = render_jinja_template([self._format(messages)], return_assistant_tokens_mask=True, **variables)
        _, spans = cast(tuple[list[str], list[list[Span]]], output)  # transformers annotates it as `str`
        return spans[0]

    def added_tokens_in(self, text: str) -> list[str]:
        """Return the tokenizer's added tokens in `text`, in order, without those that are white space."""
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return [self._added_tokens[token] for token in ids if token in self._added_tokens]

    @cached_property
    def stop_tokens(self) -> StopTokens:
        """A stop token ends a turn, and stands nowhere inside one."""
        inner = self._inner_tokens()
        # What follows an answer when it is the last turn, and when another turn follows.
        last_gap = self._probe_gap_after([_USER, _ANSWER], piece=1)
        if last_gap is None:
            return StopTokens()
        middle_gap = self._probe_gap_after([_USER, _ANSWER, _USER], piece=1) or ""
        last_tokens, middle_tokens = self.added_tokens_in(last_gap), self.added_tokens_in(middle_gap)
        leading = [token for token in middle_tokens[:1] if middle_gap.lstrip().startswith(token) and token not in inner]

        answer = None
        if not last_gap.strip():  # the turn is not closed, so the next one's first token ends it
            answer = leading[0] if leading else self._tokenizer.eos_token
        elif last_tokens:
            candidates = last_tokens
            if "".join(last_gap.split()) == "".join(last_tokens):  # of a run of tokens, prefer the last that all have
                shared = last_tokens[: fields.shared_length(last_tokens, middle_tokens)]
                candidates = shared[::-1] + last_tokens
            answer = next((token for token in candidates if token not in inner), last_tokens[0])
        if not answer:
            return StopTokens()

        call = self._call_stop_token(answer, inner)
        of_earlier_turns = [] if answer in middle_tokens else leading
        return StopTokens(answer, call, tuple(dict.fromkeys([answer, *of_earlier_turns, call])))

    # From parsed messages to what the template is given

    def _is_plain(self, message: Message) -> bool:
        return len(message) == 2 and message["role"] not in self._role_names and isinstance(message["content"], str)

    def _adapt_message(self, message: Message) -> Message:
        role, content = message["role"], message["content"]
        if fields.is_text_parts(content):
            content = fields.message_text(message, self._part_separator(canonical_role(role)))
        elif not isinstance(content, str) and not self._serializes_results:
            content = fields.to_json(content)
        return {**message, "role": self._role_names.get(role, role), "content": content}

    def _inline_reasoning(self, message: Message) -> str:
        """Return a message's content. If the template has think tags, move the reasoning out of `message` into it."""
        text = message["content"].strip()
        if END_THINK in text and THINK not in text and self._prompt_opens_reasoning:
            text = f"{THINK}\n{text}"
        if self._has_think_tags and message.get("reasoning_content", "").strip():
            text = f"{THINK}\n{message.pop('reasoning_content').strip()}\n{END_THINK}\n\n{text}".strip()
        return text

    def _format(self, messages: Messages, call_format: CallFormat | None = None) -> Messages:
        """Return adapted messages with content, reasoning and calls in the form that the template reads."""
        formatted = []
        for original in messages:
            message = dict(original)
            if isinstance(original["content"], str) and MARK.search(original["content"]):
                message["content"] = _image_parts(original["content"])
            elif self._needs_parts:
                message["content"] = fields.text_parts(original["content"])
            if "reasoning_content" in message:
                message |= dict.fromkeys(fields.REASONING_KEYS, message["reasoning_content"])
            if "tool_calls" in message:
                call_format = call_format or self._call_format
                message["tool_calls"] = [_format_call(call, call_format) for call in message["tool_calls"]]
                if call_format.null_content and not original["content"]:
                    message["content"] = None
            formatted.append(message)
        return formatted

    def _format_tools(self, options: TemplateOptions) -> TemplateOptions:
        """Put `function` around the tool schemas that lack it, if the template needs that."""
        tools = options.get("tools") or ()
        if all(not isinstance(tool, dict) or "function" in tool for tool in tools) or self._takes_flat_tools:
            return options
        tools = [t if callable(t) or "function" in t else {"type": "function", "function": t} for t in tools]
        return {**options, "tools": tools}

    def _apply(self, formatted: Messages, options: TemplateOptions, add_generation_prompt: bool) -> str:
        add_generation_prompt = add_generation_prompt and not options.get("continue_final_message")
        options = options | {"chat_template": self._source}
        try:
            text = self._tokenizer.apply_chat_template(
                formatted, tokenize=False, add_generation_prompt=add_generation_prompt, **options
            )
        except _TEMPLATE_ERRORS as error:
            raise InputError(
                f"the chat template refuses these messages: {str(error)[:400].rstrip('.!')}. "
                "Mend the row, or use another template."
            ) from None
        assert isinstance(text, str)
        return text

    # Probes

    def _probe(self, formatted: Messages, add_generation_prompt: bool = False, **options: object) -> str:
        """Return the rendered text, which is empty if the template refuses."""
        try:
            return self._apply(formatted, self._probe_options | options, add_generation_prompt)
        except InputError:
            return ""

    def _probe_skeleton(self, messages: Messages) -> Skeleton:
        """Return the skeleton of parsed messages, which is empty if the template refuses."""
        try:
            return Skeleton(self.render(Outline(self.adapt(messages)).messages, self._probe_options))
        except InputError:
            return Skeleton("")

    def _probe_gap_after(self, messages: Messages, piece: int) -> str | None:
        skeleton = self._probe_skeleton(messages)
        return skeleton.gap_after(piece) if piece in skeleton else None

    def _probe_result(self, content: str, *, linked: bool) -> str:
        messages = [_USER, _CALLER, {"role": self._role_names["tool"], "content": content}]
        return self._probe(self._format(_link_results(messages, add_names=True) if linked else messages))

    @cached_property
    def _added_tokens(self) -> dict[int, str]:
        tokens = self._tokenizer.added_tokens_decoder
        return {index: token.content for index, token in tokens.items() if token.content.strip()}

    def _inner_tokens(self) -> set[str]:
        """Return the added tokens that stand between the pieces of one turn."""
        two_calls = _CALLER | {"tool_calls": [_CALL, _CALL]}
        turns = [_ANSWER | {"reasoning_content": "a"}, _CALLER | {"content": "a"}, two_calls]
        gaps = [gap for turn in turns for gap in self._probe_skeleton([_USER, turn]).gaps[2:-1]]
        return {token for gap in gaps for token in self.added_tokens_in(gap)}

    def _call_stop_token(self, answer_token: str, inner: set[str]) -> str:
        """Take the last token after a call that ends the conversation, or else the first before its result."""
        for messages, which in (([_USER, _CALLER], -1), ([_USER, _CALLER, _RESULT], 0)):
            gap = self._probe_gap_after(messages, piece=3) or ""  # after the call's arguments
            if tokens := [token for token in self.added_tokens_in(gap) if token not in inner]:
                return answer_token if answer_token in tokens else tokens[which]
        return answer_token

    def _find_role_name(self, name: str) -> str:
        """Return the first name that the template's source quotes, of this one and the others for its role."""
        role = canonical_role(name)
        synonyms = [other for other in NATIVE_ROLES if canonical_role(other) == role]
        for candidate in (name, role, *synonyms):
            if re.search(f"[\"']{candidate}[\"']", self._source):
                return candidate
        return "system" if name == "developer" else name

    def _writes_content(self, *, as_parts: bool) -> bool:
        messages = Outline([_USER, _ANSWER]).messages
        contents = [message["content"] for message in messages]
        if as_parts:
            messages = [message | {"content": fields.text_parts(message["content"])} for message in messages]
        text = self._probe(messages)
        return all(content in text for content in contents)

    def _part_separator(self, role: str) -> str:
        """Return what the template puts between two text parts. It is empty if the template does not take parts."""
        if role not in self._separators:
            message = {"role": role, "content": fields.text_parts(placeholder(0), placeholder(1))}
            (user,) = self._format([_USER])
            messages = {"system": [message, user], "user": [message]}.get(role, [user, message])
            match = re.search(rf"{placeholder(0)}(.*?){placeholder(1)}", self._probe(messages), re.DOTALL)
            separator = match[1] if match else ""
            prints_the_list = re.search("[\"']text[\"']", separator)
            self._separators[role] = "" if prints_the_list else separator
        return self._separators[role]

    @cached_property
    def _call_format(self) -> CallFormat:
        """The first format in which the template writes a call's name and arguments, with or without its result."""
        caller = _CALLER | {"tool_calls": [{"id": "a", **_CALL}]}
        messages = Outline([_USER, caller, _RESULT | {"tool_call_id": "a", "name": "b"}]).messages
        name, arguments = messages[1]["tool_calls"][0]["function"].values()
        (key,) = arguments
        for null_content, flat, length in itertools.product((False, True), (False, True), (3, 2)):
            from_dict = self._probe(self._format(messages[:length], CallFormat("dict", flat, null_content)))
            from_text = self._probe(self._format(messages[:length], CallFormat("text", flat, null_content)))
            takes_dict = name in from_dict and key in from_dict
            takes_text = name in from_text and json.dumps(arguments) in from_text
            # A template that prints what it is given would write a dict as Python does.
            if takes_dict and not (takes_text and repr(arguments) in from_dict):
                return CallFormat("either" if from_dict == from_text else "dict", flat, null_content)
            if takes_text:
                return CallFormat("text", flat, null_content)
        return CallFormat()

    @cached_property
    def _needs_result_names(self) -> bool:
        """Whether it writes a tool's result only if that has the id and name of its call."""
        result = placeholder(0)
        if result in self._probe_result(result, linked=False):
            return False
        return result in self._probe_result(result, linked=True)

    @cached_property
    def _serializes_results(self) -> bool:
        """Whether it turns a tool's result into JSON itself, so that data must be given as data."""
        return f'{placeholder(0)}\\"' in self._probe_result(f'{placeholder(0)}"', linked=True)

    @cached_property
    def _takes_flat_tools(self) -> bool:
        flat = self._probe(self._format([_USER]), tools=[_PROBE_FUNCTION])
        wrapped = self._probe(self._format([_USER]), tools=[PROBE_TOOL])
        return PROBE_TOOL_NAME in flat or PROBE_TOOL_NAME not in wrapped

    @cached_property
    def _prompt_opens_reasoning(self) -> bool:
        return self._probe(self._format([_USER]), add_generation_prompt=True).rstrip().endswith(THINK)


def _image_parts(content: str) -> list[dict[str, str]]:
    """A text with marks of images, as the parts that templates take."""
    parts = [part for text in MARK.split(content)[::2] for part in ({"type": "image"}, *fields.text_parts(text))]
    return [part for part in parts[1:] if part.get("text") != ""]


def _format_call(call: Message, call_format: CallFormat) -> Message:
    arguments = call["function"]["arguments"]
    if call_format.arguments == "text" and not isinstance(arguments, str):
        arguments = fields.to_json(arguments)
    elif call_format.arguments == "dict":
        arguments = fields.call_arguments(call)
    function = {"name": call["function"]["name"], "arguments": arguments}
    rest = {key: value for key, value in call.items() if key != "function"}
    return rest | (function if call_format.flat else {"function": function})


def _link_results(messages: Messages, *, add_names: bool) -> Messages:
    """Give each call an id, which its result has too. Results without one answer the calls in their order."""
    linked = []
    counter = itertools.count()
    unanswered: dict[str, str] = {}  # the function's name, by the call's id
    for original in messages:
        message = dict(original)
        if "tool_calls" in message:
            message["tool_calls"] = [{"id": f"call{next(counter):05d}", **call} for call in message["tool_calls"]]
            unanswered = {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
        elif message_role(message) == "tool" and unanswered:
            same_name = [call_id for call_id, name in unanswered.items() if name == message.get("name")]
            call_id = message.setdefault("tool_call_id", [*same_name, *unanswered][0])
            name = unanswered.pop(call_id, None) if isinstance(call_id, str) else None
            if name and add_names:
                message.setdefault("name", name)
        linked.append(message)
    return linked
