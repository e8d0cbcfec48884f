"""Completions of several turns, between which the model's tool calls are run.

Turns go in rounds, so that how long a tool takes never decides which sequences are decoded together.
"""

import copy
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import NamedTuple

from abreast import threads
from abreast.data import fields, pixels
from abreast.data.fields import Message
from abreast.data.image_reader import ImageReader
from abreast.data.image_rows import PLACEHOLDER
from abreast.data.images import MARK, Picture
from abreast.data.keys import fork_rng, key
from abreast.data.prompts import Prompt
from abreast.errors import InputError
from abreast.model.network import Policy
from abreast.rollout.generator import Generator, RunTurn
from abreast.rollout.sampling import Sequence
from abreast.rollout.sources import Completion, Dialogue, OnGroup
from abreast.rollout.tool_parser import ToolParser
from abreast.rollout.tool_registry import Environment, ToolPromptPreprocessor, Toolset
from abreast.rollout.user_calls import UserFunction, Watch, call_blocking, select_arguments

# What `signal` and `sqlite3` say when they are used from another thread.
_WRONG_THREAD = re.compile("only works in main thread|can only be used in that same thread")


@dataclass(frozen=True)
class _Episode:
    """A completion in progress. `group` is the index of its prompt."""

    group: int
    sequence: Sequence
    dialogue: Dialogue
    toolset: Toolset
    environment: Environment | None
    template_options: dict[str, object]


@dataclass(frozen=True)
class ToolSource:
    """A `Source` in whose completions the model may call tools, in up to `max_rounds` turns."""

    generator: Generator
    preprocessor: ToolPromptPreprocessor
    parser: ToolParser
    max_rounds: float
    max_concurrent_calls: int
    watch: Watch

    @property
    def images(self) -> ImageReader | None:
        return self.preprocessor.encoder.images if self.preprocessor.encoder else None

    def __call__(
        self, policy: Policy, prompts: list[Prompt], keys: list[int], num_generations: int, on_group: OnGroup
    ) -> None:
        with ExitStack() as stack:
            episodes = [
                self._start_episode(policy, group, prompts[group], keys[group], generation, stack)
                for group in range(len(prompts))
                for generation in range(num_generations)
            ]
            pool = stack.enter_context(closing(threads.Pool(self.max_concurrent_calls)))
            run_turn = stack.enter_context(self.generator.session(policy, [episode.sequence for episode in episodes]))
            loop = _ToolLoop(self, episodes, pool if self.max_concurrent_calls > 1 else None, on_group)
            # A sequence that waits for a tool keeps its keys and values, so it counts against max_num_seqs.
            size = self.generator.max_num_seqs
            for start in range(0, len(episodes), size):
                loop.run(episodes[start : start + size], run_turn)

    def _start_episode(
        self, policy: Policy, group: int, prompt: Prompt, prompt_key: int, generation: int, stack: ExitStack
    ) -> _Episode:
        row, registry = prompt.record.fields, self.preprocessor.registry
        toolset = registry.toolset(row)
        environment, observation = None, ""
        if registry.has_environments:
            # How many environments are made depends on the rank, so making one must not move the global generators.
            with fork_rng(key(prompt_key, "environment", generation), policy.device), self.watch("environment_factory"):
                environment = toolset.acquire()
            stack.callback(toolset.release, environment)
            # One key for the group: its completions are compared, so a task drawn at random must be the same for all.
            with fork_rng(key(prompt_key, "reset"), policy.device):
                observation = self._reset(environment, row)

        if observation and self.images:
            row, _ = self.images.read_row(row)  # the prompt holds these pictures already
        messages = self.preprocessor.build_prompt(row, observation)
        try:
            tokens = self.preprocessor.encode({**row, "prompt": messages}) if observation else prompt.tokens
        except InputError as error:
            raise InputError(f"With what reset returned for {prompt.record.where}, {error}") from None
        sequence = Sequence(tokens, key(prompt_key, generation))
        options = {name: value for name, value in fields.template_options(row).items() if name != "tools"}
        messages = _without_marks(messages) if observation else messages
        return _Episode(group, sequence, Dialogue(messages), toolset, environment, options)

    def _reset(self, environment: Environment, row: Mapping[str, object]) -> str:
        label = f"{type(environment).__name__}.reset"
        columns = dict(row)
        if self.preprocessor.registry.routes_by_row:
            columns.pop("environment", None)
        arguments = select_arguments(label, environment.reset, columns)
        with self.watch(label):
            observation = call_blocking(label, environment.reset, copy.deepcopy(arguments))
        return "" if observation is None else _to_text(label, observation)


class _ToolResult(NamedTuple):
    value: object
    failed: bool


class _PendingCall(NamedTuple):
    name: str
    result: Callable[[], _ToolResult]


class _ToolLoop:
    """An episode's calls start when its turn ends, while others are still decoding. It resumes in the next round.

    A turn's calls run in the order written. Without a `pool`, a call runs when its result is asked for.
    """

    def __init__(
        self, source: ToolSource, episodes: list[_Episode], pool: threads.Pool | None, on_group: OnGroup
    ) -> None:
        self._source = source
        self._params = source.generator.params
        self._pool = pool
        self._on_group = on_group
        self._episodes = {episode.sequence: episode for episode in episodes}
        self._unfinished = Counter(episode.group for episode in episodes)
        self._pending: dict[Sequence, list[_PendingCall]] = {}

    def run(self, episodes: list[_Episode], run_turn: RunTurn) -> None:
        same_prompt: dict[tuple[int, bytes], list[Sequence]] = defaultdict(list)
        for episode in episodes:
            same_prompt[episode.group, episode.sequence.prompt.tobytes()].append(episode.sequence)
        groups = list(same_prompt.values())
        while groups:
            run_turn(groups, self._on_turn_end)
            pending, self._pending = self._pending, {}
            groups = [[sequence] for sequence, calls in pending.items() if self._append_results(sequence, calls)]

    def _on_turn_end(self, sequence: Sequence) -> bool:
        """Start the turn's calls. Returns whether there were any to start."""
        episode = self._episodes[sequence]
        tokens, length = sequence.all_tokens.tolist(), sequence.turn_length
        message = self._source.parser.parse_turn(tokens[:-length], tokens[-length:], episode.toolset.schemas)
        episode.dialogue.messages.append(message)
        has_rounds_left = len(sequence.tool_spans) < self._source.max_rounds
        if "tool_calls" in message and sequence.is_stopped(self._params) and has_rounds_left:
            self._pending[sequence] = self._start_calls(episode.toolset.bind(episode.environment), message)
            return True
        self._finish(episode)
        return False

    def _start_calls(self, tools: dict[str, UserFunction], message: Message) -> list[_PendingCall]:
        pending: list[_PendingCall] = []
        for call in message["tool_calls"]:
            name, arguments = call["function"]["name"], copy.deepcopy(call["function"]["arguments"])
            previous = pending[-1] if pending and self._pool else None
            run = functools.partial(_run_tool, tools, name, arguments, previous)
            pending.append(_PendingCall(name, self._pool.submit(run).result if self._pool else run))
        return pending

    def _append_results(self, sequence: Sequence, calls: list[_PendingCall]) -> bool:
        """Returns whether the episode goes on. Results that would leave no room for an answer are dropped."""
        episode = self._episodes[sequence]
        messages, pictures = [], list[Picture]()
        for call in calls:  # in the order submitted, so that a fault report names the right tool
            with self._source.watch(f"tool {call.name}"):
                value, failed = call.result()
            text = _to_text(f"The tool {call.name}", value, self._source.images, pictures)
            messages.append({"role": "tool", "name": call.name, "content": text})
            episode.dialogue.calls += 1
            episode.dialogue.failures += failed
        tokens = self._source.parser.encode_results(messages, **episode.template_options)
        if len(sequence.tokens) + len(tokens) >= sequence.max_tokens(self._params):
            self._finish(episode)
            return False
        sequence.append_tool_result(tokens)
        episode.dialogue.messages += _without_marks(messages)
        episode.dialogue.pictures += pictures
        return True

    def _finish(self, episode: _Episode) -> None:
        self._unfinished[episode.group] -= 1
        if not self._unfinished[episode.group]:
            group = [other for other in self._episodes.values() if other.group == episode.group]
            self._on_group(episode.group, [self._to_completion(member) for member in group])

    def _to_completion(self, episode: _Episode) -> Completion:
        completion = Completion.from_sequence(episode.sequence, self._params, episode.dialogue)
        if episode.environment is not None:
            completion.extra["environments"] = episode.environment
        return completion


def _run_tool(
    tools: dict[str, UserFunction], name: str, arguments: dict[str, object], previous: _PendingCall | None
) -> _ToolResult:
    if previous:
        previous.result()
    if name not in tools:
        return _ToolResult({"error": f"Tool {name} not found."}, failed=True)
    try:
        return _ToolResult(call_blocking(f"The tool {name}", tools[name], arguments), failed=False)
    except Exception as error:  # the model is shown it, and it is counted in tools/failure_frequency
        if isinstance(error.__cause__, SystemExit):  # code that a model wrote may well exit
            return _ToolResult({"error": f"Tool {name} exited with status {error.__cause__.code or 0}."}, failed=True)
        return _ToolResult({"error": str(error) or type(error).__name__}, failed=True)


def _to_text(
    label: str, value: object, images: ImageReader | None = None, pictures: list[Picture] | None = None
) -> str:
    """What the model is shown of a tool's or an environment's value. A list of blocks gives their text and images.

    An image becomes a mark in the text, and is added to `pictures`.
    """

    def text_of(value: object) -> str:
        return MARK.sub("", str(value).encode(errors="replace").decode())  # a tokenizer refuses lone surrogates

    def mark_of(image: object) -> str:
        if images is None or pictures is None:
            raise InputError(f"{label} returned an image, which only a vision model's tools may. Return text.")
        if not (pixels.is_pil(image) or isinstance(image, bytes)):  # a path or an address may be the model's words
            raise InputError(f"{label} returned {fields.abbreviate(image)} as an image. Return a PIL image or bytes.")
        try:
            pictures.append(images.read(image, portable=True))
        except InputError as error:
            raise InputError(f"{label} returned an image, but {error}") from None
        return pictures[-1].mark

    if pixels.is_pil(value):
        return mark_of(value)
    blocks = value if isinstance(value, list) and all(isinstance(block, dict) for block in value) else []
    is_image = [block.get("type") == "image" and "image" in block for block in blocks]
    if not (any(is_image) or (blocks and all(block.get("type") == "text" for block in blocks))):
        return text_of(value)
    return "".join(
        mark_of(block["image"]) if image else text_of(block.get("text", "") if block.get("type") == "text" else block)
        for block, image in zip(blocks, is_image, strict=True)
    )


def _without_marks(messages: list[Message]) -> list[Message]:
    """For reward functions and logs, with `<image>` where the model saw one."""
    return [
        {**message, "content": MARK.sub(PLACEHOLDER, message["content"])}
        if isinstance(message["content"], str)
        else message
        for message in messages
    ]


def find_main_thread_tool(completions: Iterable[Completion]) -> str | None:
    """The name of a tool that failed because it ran on another thread, if there is one."""
    for completion in completions:
        for message in completion.dialogue.messages if completion.dialogue else ():
            if message["role"] == "tool" and _WRONG_THREAD.search(message["content"]):
                return message["name"]
    return None
