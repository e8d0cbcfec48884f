"""One chat template: the form of messages that it takes, and the tokens that end its turns, both found by trial."""

import itertools
import json
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from abreast.data.chat.skeleton import END_THINK, THINK, TOOL, TOOL_NAME, Outline, Skeleton, mark
from abreast.data.conversation import NATIVE_ROLES, REASONING_KEYS, arguments_of, as_json, is_parts, role_of, text_of
from abreast.data.fields import Messages
from abreast.errors import InputError

Options = dict[str, Any]

_REFUSALS = (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError)
_GENERATION = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_KEYWORD = re.compile(r"""["'](<[^\s"'<>]{2,40}>|/\w{3,40})["']""")
_HIDDEN = "\ue000"  # a private-use character, which no template adds or trims
_ASKED = {"role": "user", "content": "a"}
_SAID = {"role": "assistant", "content": "a"}


class CallForm(NamedTuple):
    """`arguments` is "dict", "text" for JSON, or "either". `flat` calls have no `function` around them.

    With `no_content`, a turn that only calls must have None for its content, and not an empty text.
    """

    arguments: str = "dict"
    flat: bool = False
    no_content: bool = False


class Stops(NamedTuple):
    """The tokens that end an answer, and a turn that calls tools. `all` has any other that ends a turn too."""

    answer: str = ""
    call: str = ""
    all: tuple[str, ...] = ()


class Template:
    """`options` are those to try it with. `markers` lists the tokenizer's added tokens in a text."""

    def __init__(self, tokenizer: Any, source: str, options: Options, markers: Callable[[str], list[str]]) -> None:
        self._tokenizer, self._source, self._options, self.markers = tokenizer, source, options, markers
        self.marks_generation = bool(_GENERATION.search(source))
        self.knows_think_tags = THINK in source or END_THINK in source
        # What the template may look for in a text and take out of it, such as a tag, or a switch like /no_think.
        self.keywords = re.compile("|".join(map(re.escape, sorted(set(_KEYWORD.findall(source))))) or "(?!)")
        self._roles = {name: self._role(name) for name in ("tool", *NATIVE_ROLES)}
        self._joints: dict[str, str] = {}
        self._parts = False
        self._parts = not self._writes([_ASKED, _SAID]) and self._writes([_ASKED, _SAID], parts=True)

    def adapt(self, messages: Messages) -> Messages:
        """With each content as one text, the template's names for roles, and ids where it needs them."""
        if all(
            len(one) == 2 and one["role"] not in self._roles and isinstance(one["content"], str) for one in messages
        ):
            return messages
        adapted = [self._adapt(message) for message in messages]
        most = max(len(message.get("tool_calls", ())) for message in messages)
        named = bool(most) and self._needs_names
        return _linked(adapted, named=named) if named or most > 1 else adapted

    def render(self, messages: Messages, reply: bool, options: Options, hidden: frozenset[int] = frozenset()) -> str:
        """The text of adapted messages. The template does not see what the `hidden` ones say, so it cannot cut it."""
        texts = {}
        if hidden:
            messages = [dict(message) for message in messages]
            for number in hidden.intersection(range(len(messages))):
                if text := self._inline(messages[number]):
                    texts[str(number)], messages[number]["content"] = text, f"{_HIDDEN}{number}{_HIDDEN}"
        text = self._apply([self._spell(message) for message in messages], reply, self._with_tools(options))
        return re.sub(rf"{_HIDDEN}(\d+){_HIDDEN}", lambda found: texts.get(found[1], found[0]), text) if texts else text

    def generated(self, messages: Messages, options: Options) -> list[tuple[int, int]]:
        """The spans of the rendered text that the template marks with `{% generation %}`."""
        variables = {**self._tokenizer.special_tokens_map, **options, "chat_template": self._source}
        spelled = [self._spell(message) for message in messages]
        return render_jinja_template([spelled], return_assistant_tokens_mask=True, **variables)[1][0]

    @cached_property
    def stops(self) -> Stops:
        """A stop token ends a turn, and stands nowhere inside one."""
        inside, last = self._inside(), self._gap([_ASKED, _SAID], 1)
        if last is None:
            return Stops()
        between = self._gap([_ASKED, _SAID, _ASKED], 1) or ""
        following = [token for token in self.markers(between)[:1] if between.lstrip().startswith(token)]
        following = [token for token in following if token not in inside]
        closing = self.markers(last)
        if not last.strip():  # the turn is not closed, so the next one's marker ends it
            answer = following[0] if following else self._tokenizer.eos_token
        elif closing:
            shared = itertools.takewhile(
                lambda pair: pair[0] == pair[1], zip(closing, self.markers(between), strict=False)
            )
            run = [token for token, _ in shared] if "".join(last.split()) == "".join(closing) else []
            answer = next((token for token in (*run[::-1], *closing) if token not in inside), closing[0])
        else:
            return Stops()
        call = self._end_of_call(answer, inside)
        earlier = [] if answer in self.markers(between) else following
        return Stops(answer, call, tuple(dict.fromkeys([answer, *earlier, call]))) if answer else Stops()

    def _inside(self) -> set[str]:
        """The added tokens between the pieces of one turn."""
        turns = ({**_SAID, "reasoning_content": "a"}, {**_calling(1), "content": "a"}, _calling(2))
        skeletons = (self._skeleton([_ASKED, turn]) for turn in turns)
        return {token for one in skeletons if one for gap in one.gaps[2:-1] for token in self.markers(gap)}

    def _end_of_call(self, answer: str, inside: set[str]) -> str:
        for messages, end in (([_ASKED, _calling(1)], -1), (_lookup(), 0)):
            tokens = [token for token in self.markers(self._gap(messages, 3) or "") if token not in inside]
            if tokens:
                return answer if answer in tokens else tokens[end]
        return answer

    def _gap(self, messages: Messages, piece: int) -> str | None:
        """What the template writes after a piece, up to the next."""
        skeleton = self._skeleton(messages)
        return skeleton.gaps[skeleton.first[piece] + 1] if skeleton and piece in skeleton.first else None

    def _skeleton(self, messages: Messages) -> Skeleton | None:
        try:
            return Skeleton(self.render(Outline(self.adapt(messages)).marked, False, self._options))
        except InputError:
            return None

    def _adapt(self, message: dict[str, Any]) -> dict[str, Any]:
        role, content = message["role"], message["content"]
        if is_parts(content):
            content = text_of(message, self._joint(role_of(role)))
        elif not isinstance(content, str) and not self._quotes_results:
            content = as_json(content)
        return {**message, "role": self._roles.get(role, role), "content": content}

    def _role(self, name: str) -> str:
        """The first name that the template knows, of this one and the others for its role."""
        kin = [other for other in NATIVE_ROLES if role_of(other) == role_of(name)]
        known = (one for one in (name, role_of(name), *kin) if re.search(f"[\"']{one}[\"']", self._source))
        return next(known, "system" if name == "developer" else name)

    def _inline(self, message: dict[str, Any]) -> str:
        """A message's content, into which its reasoning is moved where the template has tags for that."""
        text = message["content"].strip()
        if END_THINK in text and THINK not in text and self._opens_reasoning:
            text = f"{THINK}\n{text}"
        if self.knows_think_tags and message.get("reasoning_content", "").strip():
            text = f"{THINK}\n{message.pop('reasoning_content').strip()}\n{END_THINK}\n\n{text}".strip()
        return text

    def _spell(self, message: dict[str, Any], calls: CallForm | None = None) -> dict[str, Any]:
        if len(message) == 2 and not self._parts:
            return message
        spelled = dict(message)
        if self._parts:
            spelled["content"] = [{"type": "text", "text": message["content"]}]
        if "reasoning_content" in message:
            spelled |= dict.fromkeys(REASONING_KEYS, message["reasoning_content"])
        if "tool_calls" in message:
            form = calls or self._calls
            spelled["tool_calls"] = [_spelled_call(call, form) for call in message["tool_calls"]]
            if form.no_content and not message["content"]:
                spelled["content"] = None
        return spelled

    def _with_tools(self, options: Options) -> Options:
        tools = options.get("tools") or ()
        if all(not isinstance(tool, dict) or "function" in tool for tool in tools) or self._takes_flat_tools:
            return options
        wrapped = [tool if callable(tool) or "function" in tool else {**TOOL, "function": tool} for tool in tools]
        return {**options, "tools": wrapped}

    def _apply(self, messages: Messages, reply: bool, options: Options) -> str:
        reply = reply and not options.get("continue_final_message")
        given = options | {"chat_template": self._source}
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=reply, **given)
        except _REFUSALS as error:
            raise InputError(
                f"the chat template refuses these messages: {str(error)[:400].rstrip('.!')}. "
                "Mend the row, or use another template."
            ) from None

    def _try(self, spelled: Messages, *, reply: bool = False, **options: Any) -> str:
        """The text, which is empty if the template refuses."""
        try:
            return self._apply(spelled, reply, self._options | options)
        except InputError:
            return ""

    def _writes(self, messages: Messages, *, parts: bool = False) -> bool:
        marked = Outline(messages).marked
        wrapped = [{**one, "content": [{"type": "text", "text": one["content"]}]} for one in marked]
        text = self._try(wrapped if parts else marked)
        return all(one["content"] in text for one in marked)

    def _joint(self, role: str) -> str:
        """What the template itself puts between two parts. It is empty if the template does not take parts."""
        if role not in self._joints:
            parts = {"role": role, "content": [{"type": "text", "text": mark(number)} for number in (0, 1)]}
            around = {"system": [parts, self._spell(_ASKED)], "user": [parts]}.get(role, [self._spell(_ASKED), parts])
            found = re.search(rf"{mark(0)}(.*?){mark(1)}", self._try(around), re.DOTALL)
            self._joints[role] = found[1] if found and not re.search("[\"']text[\"']", found[1]) else ""
        return self._joints[role]

    @cached_property
    def _calls(self) -> CallForm:
        marked = Outline([_ASKED, _calling(1, id="a"), {**_lookup()[2], "tool_call_id": "a", "name": "b"}]).marked
        name, arguments = marked[1]["tool_calls"][0]["function"].values()
        for no_content, flat, count in itertools.product((False, True), (False, True), (3, 2)):
            as_dict, as_text = (
                self._try([self._spell(one, CallForm(form, flat, no_content)) for one in marked[:count]])
                for form in ("dict", "text")
            )
            takes_text = name in as_text and json.dumps(arguments) in as_text
            # A template that prints what it is given would write a dict as Python does.
            if name in as_dict and next(iter(arguments)) in as_dict and not (takes_text and repr(arguments) in as_dict):
                return CallForm("either" if as_dict == as_text else "dict", flat, no_content)
            if takes_text:
                return CallForm("text", flat, no_content)
        return CallForm()

    def _results(self, content: str, *, linked: bool = False) -> str:
        messages = [*_lookup()[:2], {"role": self._roles["tool"], "content": content}]
        return self._try([self._spell(one) for one in (_linked(messages, named=True) if linked else messages)])

    @cached_property
    def _needs_names(self) -> bool:
        return mark(0) not in self._results(mark(0)) and mark(0) in self._results(mark(0), linked=True)

    @cached_property
    def _quotes_results(self) -> bool:
        """Whether it turns a result to JSON, so that data must be given as data."""
        return f'{mark(0)}\\"' in self._results(f'{mark(0)}"', linked=True)

    @cached_property
    def _takes_flat_tools(self) -> bool:
        flat, wrapped = (self._try([self._spell(_ASKED)], tools=[tool]) for tool in (TOOL["function"], TOOL))
        return TOOL_NAME in flat or TOOL_NAME not in wrapped

    @cached_property
    def _opens_reasoning(self) -> bool:
        return self._try([self._spell(_ASKED)], reply=True).rstrip().endswith(THINK)


def _calling(count: int, **more: str) -> dict[str, Any]:
    calls = [{**more, "type": "function", "function": {"name": "a", "arguments": {"a": 1}}} for _ in range(count)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _lookup() -> Messages:
    return [_ASKED, _calling(1), {"role": "tool", "content": "a"}]


def _spelled_call(call: dict[str, Any], form: CallForm) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if form.arguments == "text" and not isinstance(arguments, str):
        arguments = as_json(arguments)
    elif form.arguments == "dict":
        arguments = arguments_of(call)
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {key: value for key, value in call.items() if key != "function"} | (
        function if form.flat else {"function": function}
    )


def _linked(messages: Messages, *, named: bool) -> Messages:
    """With an id for each call, which its result has too. Results without one answer the calls in their order."""
    linked, numbers = [], itertools.count()
    waiting: dict[str, str] = {}
    for given in messages:
        message = dict(given)
        if "tool_calls" in message:
            message["tool_calls"] = [{"id": f"call{next(numbers):05d}", **call} for call in message["tool_calls"]]
            waiting = {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
        elif role_of(message["role"]) == "tool" and waiting:
            same = [key for key, name in waiting.items() if name == message.get("name")]
            key = message.setdefault("tool_call_id", [*same, *waiting][0])
            if (name := waiting.pop(key, None)) and named:
                message.setdefault("name", name)
        linked.append(message)
    return linked
