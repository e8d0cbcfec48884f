"""Sweep the chat templates of the installed `trl` package with rows of every kind, for every method.

    python benchmarks/templates.py [--training] [--show] [--json] [--against OUTCOMES.json] [NAME...]

Each piece of a row is a word that stands nowhere else, so the tokens show whether it was written, and whether it is
trained. A refusal is held against every form in which the template could have been given the row.
The exit status is 1 for a silent loss or a needless refusal.
"""

import argparse
import collections
import importlib.util
import itertools
import json
import logging
import re
import sys
from pathlib import Path

import tokenizers
import transformers

from abreast import InputError
from abreast.data.preferences import DPOPreprocessor, KTOPreprocessor, RewardPreprocessor
from abreast.data.prompts import PromptPreprocessor
from abreast.data.sft import SFTPreprocessor
from abreast.data.tokenizer import Encoder

MARKERS = re.compile(
    r"<\|[\w:\"-]+\|?>|<\w+\|>|<\uff5c[^<>]+\uff5c>|</?(?:think|tool_call|assistant|s)>|<\w+_of_\w+>|\[/?[A-Z_]+\]"
)
# The first letter of a piece says whose it is: System, User, Tool; or the assistant's Answer, Reasoning, Call or
# Value. In the assistant's turn, X stands for what must not be trained, and Y for reasoning that may be dropped.
PIECE = re.compile(r"[SUTARCVXY]zz\d")
SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "Which."}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The tide.", "parameters": SCHEMA}}]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def user(number=1):
    return turn("user", f"Is Uzz{number} here?")


def answer(number=1, letter="A", **more):
    return turn("assistant", f"It is {letter}zz{number}.", **more)


def thinking(number=1, letters="RA"):
    return turn("assistant", f"<think>\nSo {letters[0]}zz{number}.\n</think>\n\nIt is {letters[1]}zz{number}.")


def call(number=1, *, text=False):
    arguments = {"port": f'The "Vzz{number}"\nof Brest', "hours": 3}
    function = {"name": f"Czz{number}", "arguments": json.dumps(arguments) if text else arguments}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(number=1):
    return turn("tool", f'{{"at": "Tzz{number}"}}', name=f"Czz{number}", tool_call_id=f"call0000{number}")


def calling(*calls, content="", **more):
    return turn("assistant", content, tool_calls=list(calls), **more)


def parts(message, kind="text"):
    return {**message, "content": [{"type": kind, "text": message["content"]}]}


def split(message):
    return {**message, "content": [{"type": "text", "text": text} for text in ("Well.", message["content"])]}


SYSTEM = turn("system", "Be Szz1.")
# For each kind of row: the prompt, and the answer.
KINDS = {
    "plain": ([user()], [answer()]),
    "several turns": ([user()], [answer(), user(2), answer(2)]),
    "earlier turns": ([user(), answer(1, "X"), user(2)], [answer(2)]),
    "white space": ([turn("user", "\n Uzz1 \n")], [turn("assistant", " Azz1\n\n"), user(2), answer(2)]),
    "system": ([SYSTEM, user()], [answer(), user(2), answer(2)]),
    "developer": ([turn("developer", "Be Szz1."), user()], [answer()]),
    "other role names": ([turn("Human", "Uzz1")], [turn("gpt", "Azz1"), turn("USER", "Uzz2"), turn("model", "Azz2")]),
    "text parts": ([parts(user())], [parts(answer()), parts(user(2), "input_text"), parts(answer(2), "output_text")]),
    "several parts": ([split(user())], [split(answer())]),
    "weight 0": ([user()], [answer(1, "X", weight=0), user(2), answer(2, weight=1)]),
    "empty tool_calls": ([user()], [answer(tool_calls=[], function_call=None)]),
    "reasoning in tags": ([user()], [thinking(), user(2), thinking(2)]),
    "reasoning in the prompt": ([user(), thinking(1, "YX"), user(2)], [thinking(2)]),
    "reasoning field": ([user()], [answer(reasoning_content="Rzz1"), user(2), answer(2, reasoning_content="Rzz2")]),
    "a call": ([user()], [calling(call())]),
    "call and result": ([user()], [calling(call()), result(), answer()]),
    "arguments as text": ([user()], [calling(call(text=True), content=None), result(), answer()]),
    "function_call": (
        [user()],
        [turn("assistant", None, function_call=call(text=True)["function"]), turn("function", "Tzz1"), answer()],
    ),
    "two rounds": ([user()], [calling(call()), result(), answer(), user(2), calling(call(2)), result(2), answer(2)]),
    "parallel calls": ([user()], [calling(call(), call(2)), result(), result(2), answer()]),
    "words before a call": ([user()], [calling(call(), content="Azz2"), result(), answer()]),
    "reasoning before a call": (
        [user()],
        [calling(call(), reasoning_content="Rzz1"), result(), answer(), user(2), answer(2)],
    ),
}
# These say the same as another kind, and must give its tokens.
ALIKE = {"empty tool_calls": "plain", "text parts": "several turns", "arguments as text": "call and result"}
WHOLE = ("sft", "sft, assistant only")  # they get the row as one conversation
METHODS = (*WHOLE, "sft, completion", "dpo", "kto", "reward", "prompt")
GARBLED = {
    "parts are printed": r"""['"]type['"]: ['"]\w*text""",
    "arguments are encoded twice": r'\\"port\\"|\{\{"port"',
    "arguments are printed by Python": r"\{'port'",
    "a role is not known": r"Human|gpt|USER(?!_)|>function\W+Tzz",
}
INNER = ("</tool_call>", "<tool_call|>", '<|"|>', "</think>")  # markers that do not end a turn


def tokenizer_for(template):
    """A token for each byte and for a few runs of them, and for each of the template's markers."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(["It is\n\n Is here? So.\n assistant user system\n\n"], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<BOS>", eos_token="<EOS>")
    roles = [f"<|{role}|>" for role in ("system", "user", "assistant", "tool")]
    tokenizer.add_tokens(sorted({*MARKERS.findall(template), *roles}), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def encode(encoder, vocab_size, method, prompt, reply):
    """The tokens of the row, and the positions of those that are trained."""
    tools = {"tools": TOOLS} if "Czz" in str(reply) else {}
    if method == "prompt":
        return PromptPreprocessor(encoder, vocab_size, None, {}).encode(
            {"prompt": prompt + reply + [user(9)], **tools}
        ).tolist(), []
    if method in WHOLE:
        preprocessor = SFTPreprocessor(encoder, vocab_size, assistant_only=method != "sft")
        (sample,) = preprocessor.encode({"messages": prompt + reply, **tools})
    elif method == "sft, completion":
        (sample,) = SFTPreprocessor(encoder, vocab_size).encode({"prompt": prompt, "completion": reply, **tools})
    elif method == "kto":
        row = {"prompt": prompt, "completion": reply, "label": 1, **tools}
        (sample,) = KTOPreprocessor(encoder, vocab_size, None).encode(row).samples
    else:
        row = {"prompt": prompt, "chosen": reply, "rejected": [turn("assistant", "No.")], **tools}
        if method == "dpo":
            sample, _ = DPOPreprocessor(encoder, vocab_size, None).encode(row)
        else:
            sample, _ = RewardPreprocessor(encoder, vocab_size, None).encode(row).samples
    return sample.tokens.tolist(), [] if method == "reward" else (sample.loss_positions + 1).tolist()


def required_pieces(method, prompt, reply):
    """The pieces that must be written. Reasoning may go from a turn that is not trained."""
    if method == "prompt":
        return {piece for piece in PIECE.findall(json.dumps([*prompt, *reply, user(9)])) if piece[0] not in "RY"}
    return {piece for piece in PIECE.findall(json.dumps(prompt + reply)) if piece[0] != "Y" or method in WHOLE}


def find_faults(tokenizer, method, prompt, reply, tokens, positions):
    """What is wrong with a row's tokens."""
    text, trained = tokenizer.decode(tokens), tokenizer.decode([tokens[position] for position in positions])
    faults = [f"{piece} is lost" for piece in required_pieces(method, prompt, reply) if piece not in text]
    faults += [fault for fault, pattern in GARBLED.items() if re.search(pattern, text)]
    if method != "prompt" and re.search(r"think>\s*<think>\s*So Rzz", text):
        faults.append("reasoning is opened twice")
    if re.search(r"(?i)developer\W+(\w+\W+)?Be Szz", text) and "developer" not in tokenizer.chat_template:
        faults.append("a role is not known")
    if method in ("reward", "prompt"):
        return faults
    messages = prompt + reply
    for number, message in enumerate(messages):
        is_assistant = message["role"] in ("assistant", "gpt", "model")
        pieces = PIECE.findall(json.dumps(message | {"name": 0}))
        wanted = (method in WHOLE or number >= len(prompt)) and message.get("weight") != 0
        wanted &= is_assistant or method in ("sft", "sft, completion")
        wrong = [piece for piece in pieces if piece in text and (piece in trained) != wanted]
        faults += [f"{piece} is {'not ' * wanted}trained" for piece in wrong]
        # Where all is trained, only the last turn's end can be told from what follows it.
        if wanted and is_assistant and (number == len(messages) - 1 or method not in ("sft", "sft, completion")):
            lasts = {max(pieces, key=trained.rfind), max(pieces)}  # a template may put the content after the results
            ending = "".join(PIECE.split(trained.rpartition(last)[2])[0] for last in lasts)
            added = [token.content for token in tokenizer.added_tokens_decoder.values()]
            if not any(token in ending for token in added if token not in INNER):
                faults.append("no token ends the turn")
    return faults


def forms(messages):
    """The conversation in each form that a template might want."""
    choices = (0, 1), (0, 1), (0, 1), ("tool", "ipython", "environment"), ("", None)
    for as_parts, as_text, inline, tool, nothing in itertools.product(*choices):
        converted = []
        for original in messages:
            role = {"tool": tool, "function": tool, "developer": "system"}.get(original["role"], original["role"])
            message = {**original, "role": role, "content": original["content"] or ""}
            if old := message.pop("function_call", None):
                message["tool_calls"] = [{**call(), "function": old}]
            if inline and "reasoning_content" in message:
                message["content"] = f"<think>{message.pop('reasoning_content')}</think>{message['content']}"
            if message.get("tool_calls"):
                numbers = [int(entry["function"]["name"][-1]) for entry in message["tool_calls"]]
                message["tool_calls"] = [call(number, text=as_text) for number in numbers]
                message["content"] = message["content"] or nothing
            converted.append(parts(message) if as_parts and isinstance(message["content"], str) else message)
        yield inline, converted


def is_writable(tokenizer, method, prompt, reply):
    """Whether the template writes all pieces in some form. Tags for reasoning count only where it knows them."""
    messages = prompt + reply + [user(9)] * (method == "prompt")
    for inline, converted in forms(messages):
        if inline and "think>" not in tokenizer.chat_template:
            continue
        try:
            text = tokenizer.apply_chat_template(
                converted, tools=TOOLS if "Czz" in str(reply) else None, tokenize=False
            )
        except Exception:  # a template may raise anything
            continue
        if all(piece in text for piece in required_pieces(method, prompt, reply)) and "'type'" not in text:
            return True
    return False


def mark_trained(tokenizer, tokens, positions):
    trained = set(positions)
    runs = itertools.groupby(enumerate(tokens), lambda pair: pair[0] in trained)
    return "".join(("«{}»" if on else "{}").format(tokenizer.decode([token for _, token in run])) for on, run in runs)


def sweep(paths):
    """For each template, kind and method: the outcome, its reason, and the tokens."""
    outcomes = {}
    for path in paths:
        tokenizer = tokenizer_for(path.read_text(encoding="utf-8"))
        encoder = Encoder(tokenizer)
        for (kind, row), method in itertools.product(KINDS.items(), METHODS):
            try:
                tokens, positions = encode(encoder, len(tokenizer), method, *row)
            except InputError as error:
                outcome = ["needless" if is_writable(tokenizer, method, *row) else "refused", str(error), None, ""]
            else:
                wrong = find_faults(tokenizer, method, *row, tokens, positions)
                if kind in ALIKE and [tokens, positions] != outcomes[f"{path.stem} / {ALIKE[kind]} / {method}"][2]:
                    wrong.append(f"its tokens are not those of {ALIKE[kind]!r}")
                outcome = [
                    "silent" if wrong else "right",
                    "; ".join(wrong),
                    [tokens, positions],
                    mark_trained(tokenizer, tokens, positions),
                ]
            outcomes[f"{path.stem} / {kind} / {method}"] = outcome
    return outcomes


def report(title, outcomes):
    """A template counts under the worst outcome of any method."""
    order = ("silent", "needless", "refused", "right")
    worst = collections.defaultdict(dict)
    for name, (outcome, *_) in outcomes.items():
        template, kind, _ = name.split(" / ")
        worst[kind][template] = min(outcome, worst[kind].get(template, "right"), key=order.index)
    print(f"\n{title:<26}{'right':>8}{'refused':>9}{'needlessly':>12}{'silent loss':>13}")
    for kind, templates in {**worst, "all cases": {name: case[0] for name, case in outcomes.items()}}.items():
        counts = collections.Counter(templates.values())
        print(f"{kind:<26}{counts['right']:>8}{counts['refused']:>9}{counts['needless']:>12}{counts['silent']:>13}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="templates, by their files' names; by default all")
    parser.add_argument("--training", action="store_true", help="sweep TRL's variants for training instead")
    parser.add_argument("--against", type=Path, help="another version's --json, whose right rows must not change")
    parser.add_argument("--show", action="store_true", help="print every row, with its trained tokens in «marks»")
    parser.add_argument("--json", action="store_true", help="print the outcomes as JSON")
    args = parser.parse_args()
    if not (trl := importlib.util.find_spec("trl")):
        sys.exit("The templates come from trl, which is not installed.")
    paths = sorted((Path(trl.origin).parent / "chat_templates").glob("*.jinja"))
    if args.names:
        paths = [path for path in paths if path.stem in args.names]
    else:
        paths = [path for path in paths if path.stem.endswith("_training") == args.training]
    logging.getLogger("abreast").setLevel(logging.ERROR)
    outcomes = sweep(paths)
    if args.json:
        return print(json.dumps(outcomes))
    bad = {name: case for name, case in outcomes.items() if case[0] in ("silent", "needless")}
    for name, (outcome, reason, _, shown) in (outcomes if args.show else bad).items():
        print(f"{outcome}: {name}: {reason}\n    {shown[-420:]!r}")
    report(f"{len(paths)} templates", outcomes)
    if args.against:
        theirs = {name: case for name, case in json.loads(args.against.read_bytes()).items() if name in outcomes}
        right = [name for name, case in theirs.items() if case[0] == "right"]
        changed = [name for name in right if theirs[name][2] != outcomes[name][2]]
        for name in changed:
            new = outcomes[name][3][-420:] or outcomes[name][1]
            print(f"changed: {name}\n    {theirs[name][3][-420:]!r}\n    {new!r}")
        report("the other version", theirs)
        print(f"\nOf its {len(right):,} right rows, {len(right) - len(changed):,} get the same tokens and targets.")
    sys.exit(bool(bad))


if __name__ == "__main__":
    main()
