"""Whatever the template and the spelling of a row, each piece is written and trained as its role says, or refused."""

import json
import random
import re

import pytest

from abreast import InputError
from abreast.data.preferences import DPOPreprocessor, KTOPreprocessor, RewardPreprocessor
from abreast.data.prompts import PromptPreprocessor
from abreast.data.sft import SFTPreprocessor
from abreast.data.tokenizer import Encoder
from tests.data import templates
from tests.tiny import turn

METHODS = ("sft", "assistant only", "completion", "dpo", "kto", "reward", "prompt")
QUICK_QUIRKS = ("plain", "cuts earlier reasoning", "has results inside the turn", "marks generation")
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {}}}]
PIECE = re.compile(r"P\d+Q")
# Text that looks like a template's own, and like other pieces.
FILLERS = ["", "a", "user", "the cat", 'say "so"', "two\n\nlines", "{", "é 猫", "back\\slash"]


class Conversation:
    """Random messages in random spellings. `pieces` has the kind of each piece, and the index of its message."""

    def __init__(self, rng):
        self.rng, self.messages, self.roles, self.pieces = rng, [], [], {}
        self.tools = rng.random() < 0.5
        if rng.random() < 0.3:
            self.add("system", ["system", "developer", "System"], self.content("system"))
        for _ in range(rng.randint(1, 3)):
            self.add("user", ["user", "user", "human", "USER"], self.content("user"))
            self.prompt_length = len(self.messages)
            while self.tools and rng.random() < 0.4:
                self.calls()
            answer = self.with_reasoning(self.text("answer"))
            self.add("assistant", ["assistant", "assistant", "gpt", "model"], **answer)

    def text(self, kind):
        piece = f"P{len(self.pieces)}Q"
        self.pieces[piece] = kind, len(self.messages)
        space = self.rng.choices(["", " ", "\n"], [4, 1, 1], k=2)
        return f"{space[0]}{self.rng.choice(FILLERS)} {piece}".lstrip(" " * (not space[0])) + space[1]

    def content(self, kind, text=None):
        text = self.text(kind) if text is None else text
        parts = [[{"type": "text", "text": text}], [{"type": "input_text", "text": text, "image": None}], [text]]
        return self.rng.choice([text, text, text, *parts, [{"text": "so "}, {"text": text}]]) if text else text

    def with_reasoning(self, text, tags="tags"):
        notation = self.rng.choice([None] * 5 + ["tags", "reasoning_content", "thinking", "part"])
        extra = self.rng.choice([{}] * 5 + [{"weight": 0}, {"weight": 1}, {"tool_calls": [], "function_call": None}])
        if notation == "tags":
            return {"content": f"<think>\n{self.text(tags)}\n</think>\n\n{text}", **extra}
        if notation == "part":
            parts = [{"type": "thinking", "thinking": self.text("reasoning")}, {"type": "text", "text": text}]
            return {"content": parts, **extra}
        return {"content": self.content("", text), **({notation: self.text("reasoning")} if notation else {}), **extra}

    def calls(self):
        rng, functions = self.rng, []
        for kind in ("call", "calls")[: rng.choice([1, 1, 2])]:
            arguments = rng.choice([{}, {"n": 7}, {"b": True, "a": [None]}])
            arguments |= {"key": [self.text(kind)]} if rng.random() < 0.8 else {}
            name = PIECE.search(self.text(kind))[0]
            functions.append({"name": name, "arguments": rng.choice([arguments, json.dumps(arguments)])})
        fields = self.with_reasoning(self.text("words") if rng.random() < 0.3 else "", "tags-by-call")
        fields["content"] = fields["content"] or rng.choice(["", None])
        if len(functions) == 1 and rng.random() < 0.3:
            fields["function_call"] = functions[0]
        else:
            fields["tool_calls"] = [rng.choice([call, {"type": "function", "function": call}]) for call in functions]
        self.add("assistant", ["assistant"], **fields)
        for _ in functions:
            text = self.text("result")
            content = rng.choice([text, {"found": text}, [{"type": "text", "text": text}]])
            self.add("tool", ["tool", "function"], content)

    def add(self, role, names, content, **extra):
        self.roles.append(role)
        self.messages.append({"role": self.rng.choice(names), "content": content, **extra})


def encode(method, encoder, vocab_size, messages, prompt_length, columns):
    """The row's tokens, and those that are trained."""
    prompt, answer = messages[:prompt_length], messages[prompt_length:]
    pair = {"prompt": prompt, "chosen": answer, "rejected": turn("assistant", "no"), **columns}
    if method == "prompt":
        row = {"prompt": messages + turn("user", "and"), **columns}
        return PromptPreprocessor(encoder, vocab_size, None, {}).encode(row), []
    if method == "reward":
        return RewardPreprocessor(encoder, vocab_size, None).encode(pair).samples[0].tokens, []
    if method == "dpo":
        sample = DPOPreprocessor(encoder, vocab_size, None).encode(pair)[0]
    elif method == "kto":
        row = {"prompt": prompt, "completion": answer, "label": 1, **columns}
        sample = KTOPreprocessor(encoder, vocab_size, None).encode(row).samples[0]
    else:
        row = {"prompt": prompt, "completion": answer} if method == "completion" else {"messages": messages}
        preprocessor = SFTPreprocessor(encoder, vocab_size, assistant_only=method == "assistant only")
        (sample,) = preprocessor.encode(row | columns)
    return sample.tokens, sample.targets


@pytest.mark.parametrize(
    "quirk", [pytest.param(name, marks=() if name in QUICK_QUIRKS else pytest.mark.slow) for name in templates.QUIRKS]
)
def test_every_piece_is_in_its_place_or_the_row_is_refused(quirk):
    tokenizer, rng, written = templates.tokenizer(quirk), random.Random(quirk), 0
    encoder, unwritable = Encoder(tokenizer), templates.QUIRKS[quirk][1].split()
    stops = tokenizer.convert_ids_to_tokens(encoder.stop_tokens())
    for method in METHODS * 20:
        conversation = Conversation(rng)
        messages = conversation.messages
        prompt_length = {"sft": 0, "assistant only": 0, "prompt": len(messages)}.get(method, conversation.prompt_length)
        trained_turns = {
            n for n in range(prompt_length, len(messages)) if messages[n].get("weight") != 0 or method == "reward"
        }
        needed = {
            piece: (kind, index)
            for piece, (kind, index) in conversation.pieces.items()
            if kind not in ("reasoning", "tags", "tags-by-call") or index in trained_turns
        }
        kinds = {kind for kind, _ in needed.values()}
        kinds |= {f"any-{kind}" for kind, _ in conversation.pieces.values()}  # those that may be dropped too
        columns = {"tools": TOOLS if conversation.tools else []}
        if kinds & set(unwritable):
            with pytest.raises(InputError, match=r"drops the .* of message \d+ .*skip_bad_rows"):
                encode(method, encoder, len(tokenizer), messages, prompt_length, columns)
            continue
        written += 1
        tokens, targets = encode(method, encoder, len(tokenizer), messages, prompt_length, columns)
        text, trained = tokenizer.decode(tokens), tokenizer.decode(targets)
        assert [piece for piece in needed if text.count(piece) < 1] == [], (method, messages, text)
        assert not re.search(r"""['"]text['"]|\\"key|'key'|None\W*</?\|""", text), (method, messages, text)
        if method in ("reward", "prompt"):
            continue
        everything = method in ("sft", "completion")
        for piece, (_, index) in conversation.pieces.items():
            is_assistant = conversation.roles[index] == "assistant"
            if text.count(piece) == 1:  # a call's name may be repeated with its result
                should_train = index in trained_turns and (is_assistant or everything)
                assert (piece in trained) == should_train, (piece, method, text, trained)
        if len(messages) - 1 in trained_turns and quirk != "marks results as generated":
            assert trained.rstrip().endswith(tuple(stops)), (method, text, trained)
    assert written > 25


def test_a_broken_character_outside_the_content_is_refused():
    tokenizer = templates.tokenizer("plain")
    with pytest.raises(InputError, match=r"broken character, in '<\|bob\\ud83d'"):
        SFTPreprocessor(Encoder(tokenizer), len(tokenizer)).encode({"messages": turn("bob\ud83d", "a")})


def test_a_result_whose_id_is_not_text_is_written():
    tokenizer = templates.tokenizer("plain")
    caller = {"role": "assistant", "tool_calls": [{"name": "find"}, {"name": "add"}]}
    result = {"role": "tool", "tool_call_id": ["a"], "content": "seven"}
    row = {"messages": [*turn("user", "a"), caller, result]}
    (sample,) = SFTPreprocessor(Encoder(tokenizer), len(tokenizer)).encode(row)
    assert tokenizer.decode(sample.tokens).endswith("<|tool|>seven<|end|>")
