"""Whatever the template and the spelling of a row, each piece is written and trained as its role says, or refused."""

import json
import random
import re

import pytest

from abreast import InputError
from abreast.data.examples import Examples
from abreast.data.preferences import Judged, Pairs, Ranked
from abreast.data.prompts import Prompts
from abreast.data.tokenizer import Encoder
from tests.data import templates
from tests.tiny import turn

METHODS = ("sft", "assistant only", "completion", "dpo", "kto", "reward", "prompt")
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {}}}]
PIECE = re.compile(r"P\d+Q")
# Text that looks like a template's own, and like other pieces.
FILLERS = ["", "a", "user", "the cat", 'say "so"', "two\n\nlines", "{", "é 猫", "back\\slash"]


class Conversation:
    """Random messages in random spellings. `pieces` has the kind of each piece, and the number of its message."""

    def __init__(self, draw):
        self.draw, self.messages, self.roles, self.pieces = draw, [], [], {}
        self.tools = draw.random() < 0.5
        if draw.random() < 0.3:
            self.add("system", ["system", "developer", "System"], self.content("system"))
        for _ in range(draw.randint(1, 3)):
            self.add("user", ["user", "user", "human", "USER"], self.content("user"))
            self.asked = len(self.messages)
            while self.tools and draw.random() < 0.4:
                self.calls()
            self.add("assistant", ["assistant", "assistant", "gpt", "model"], **self.thought(self.text("answer")))

    def text(self, kind):
        piece = f"P{len(self.pieces)}Q"
        self.pieces[piece] = kind, len(self.messages)
        space = self.draw.choices(["", " ", "\n"], [4, 1, 1], k=2)
        return f"{space[0]}{self.draw.choice(FILLERS)} {piece}".lstrip(" " * (not space[0])) + space[1]

    def content(self, kind, text=None):
        text = self.text(kind) if text is None else text
        parts = [[{"type": "text", "text": text}], [{"type": "input_text", "text": text, "image": None}], [text]]
        return self.draw.choice([text, text, text, *parts, [{"text": "so "}, {"text": text}]]) if text else text

    def thought(self, said, tags="tags"):
        way = self.draw.choice([None] * 5 + ["tags", "reasoning_content", "thinking", "part"])
        more = self.draw.choice([{}] * 5 + [{"weight": 0}, {"weight": 1}, {"tool_calls": [], "function_call": None}])
        if way == "tags":
            return {"content": f"<think>\n{self.text(tags)}\n</think>\n\n{said}", **more}
        if way == "part":
            parts = [{"type": "thinking", "thinking": self.text("reasoning")}, {"type": "text", "text": said}]
            return {"content": parts, **more}
        return {"content": self.content("", said), **({way: self.text("reasoning")} if way else {}), **more}

    def calls(self):
        draw, functions = self.draw, []
        for kind in ("call", "calls")[: draw.choice([1, 1, 2])]:
            arguments = draw.choice([{}, {"n": 7}, {"b": True, "a": [None]}])
            arguments |= {"key": [self.text(kind)]} if draw.random() < 0.8 else {}
            name = PIECE.search(self.text(kind))[0]
            functions.append({"name": name, "arguments": draw.choice([arguments, json.dumps(arguments)])})
        fields = self.thought(self.text("words") if draw.random() < 0.3 else "", "tags-by-call")
        fields["content"] = fields["content"] or draw.choice(["", None])
        if len(functions) == 1 and draw.random() < 0.3:
            fields["function_call"] = functions[0]
        else:
            fields["tool_calls"] = [draw.choice([one, {"type": "function", "function": one}]) for one in functions]
        self.add("assistant", ["assistant"], **fields)
        for _ in functions:
            text = self.text("result")
            self.add(
                "tool", ["tool", "function"], draw.choice([text, {"found": text}, [{"type": "text", "text": text}]])
            )

    def add(self, role, names, content, **more):
        self.roles.append(role)
        self.messages.append({"role": self.draw.choice(names), "content": content, **more})


def encode(method, encoder, size, messages, first, columns):
    """The row's tokens, and those that are trained."""
    prompt, answer = messages[:first], messages[first:]
    pair = {"prompt": prompt, "chosen": answer, "rejected": turn("assistant", "no"), **columns}
    if method == "prompt":
        return Prompts(encoder, size, None, {}).encode({"prompt": messages + turn("user", "and"), **columns}), []
    if method == "reward":
        return Ranked(encoder, size, None).encode(pair).sequences[0].tokens, []
    if method == "dpo":
        sequence = Pairs(encoder, size, None).encode(pair)[0]
    elif method == "kto":
        sequence = Judged(encoder, size, None).encode({"prompt": prompt, "completion": answer, "label": 1, **columns})[
            0
        ][0]
    else:
        row = {"prompt": prompt, "completion": answer} if method == "completion" else {"messages": messages}
        sequence = Examples(encoder, size, assistant_only=method == "assistant only").encode(row | columns)[0]
    return sequence.tokens, sequence.targets


@pytest.mark.parametrize("quirk", templates.QUIRKS)
def test_every_piece_is_in_its_place_or_the_row_is_refused(quirk):
    tokenizer, draw, written = templates.tokenizer(quirk), random.Random(quirk), 0
    encoder, unwritable = Encoder(tokenizer), templates.QUIRKS[quirk][1].split()
    stops = tokenizer.convert_ids_to_tokens(encoder.stop_tokens())
    for method in METHODS * 20:
        made = Conversation(draw)
        messages = made.messages
        first = {"sft": 0, "assistant only": 0, "prompt": len(messages)}.get(method, made.asked)
        kept = {n for n in range(first, len(messages)) if messages[n].get("weight") != 0 or method == "reward"}
        needed = {
            piece: (kind, number)
            for piece, (kind, number) in made.pieces.items()
            if kind not in ("reasoning", "tags", "tags-by-call") or number in kept
        }
        kinds = {kind for kind, _ in needed.values()}
        kinds |= {f"any-{kind}" for kind, _ in made.pieces.values()}  # those that may be dropped too
        if kinds & set(unwritable):
            with pytest.raises(InputError, match=r"drops the .* of message \d+ .*skip_bad_rows"):
                encode(method, encoder, len(tokenizer), messages, first, {"tools": TOOLS * made.tools})
            continue
        written += 1
        text, trained = map(
            tokenizer.decode, encode(method, encoder, len(tokenizer), messages, first, {"tools": TOOLS * made.tools})
        )
        assert [piece for piece in needed if text.count(piece) < 1] == [], (method, messages, text)
        assert not re.search(r"""['"]text['"]|\\"key|'key'|None\W*</?\|""", text), (method, messages, text)
        if method in ("reward", "prompt"):
            continue
        everything = method in ("sft", "completion")
        for piece, (_, number) in made.pieces.items():
            spoken = made.roles[number] == "assistant"
            if text.count(piece) == 1:  # a call's name may be said again with its result
                assert (piece in trained) == (number in kept and (spoken or everything)), (piece, method, text, trained)
        if len(messages) - 1 in kept and quirk != "marks results as generated":
            assert trained.rstrip().endswith(tuple(stops)), (method, text, trained)
    assert written > 25
