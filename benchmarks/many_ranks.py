"""What a step costs each rank when there are many: the plan's balance and time, and the exchanges' bytes and time.

python benchmarks/many_ranks.py gsm8k/train.jsonl [--ranks 8 128 1024]

Rows are GSM8K's, in a real tokenizer's tokens. The plan is made for the whole global batch. Payloads are recorded from
a real trainer that runs one rank's share, step after step; each step then stands for another rank. Nothing is sent.
"""

import argparse
import gc
import itertools
import json
import pickle
import random
import tempfile
import time
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import transformers

import abreast
from abreast.data import plan, source
from abreast.data.sample import Sample
from abreast.metrics import combine
from abreast.ranks import sync

RECORDED = 8  # steps


class Workload(NamedTuple):
    name: str
    rows: int  # for each rank
    micro_batch: int
    group: int = 1  # completions of a prompt


WORKLOADS = [
    Workload("SFT", 8, 8),
    Workload("SFT", 8, 2),
    Workload("GRPO", 8, 8, group=8),
    Workload("GRPO", 32, 8, group=8),
]


def timed(work):
    """The result, and the least of three runs' milliseconds."""
    runs = []
    for _ in range(3):
        start = time.perf_counter()
        result = work()
        runs.append(1000 * (time.perf_counter() - start))
    return result, min(runs)


def global_batch(pairs, workload, ranks):
    """A first token of its own keeps a question that is drawn twice from being shared."""
    rng, rows = random.Random(0), []
    for number in range(ranks * workload.rows // workload.group):
        question, answer = rng.choice(pairs)
        for reply in [answer, *(rng.choice(pairs)[1] for _ in range(workload.group - 1))]:
            rows.append((Sample.of([number, *question[1:], *reply], [0] * len(question) + [1] * len(reply)),))
    return rows


def measure_plan(pairs, workload, ranks):
    """The mean rank's tokens as a share of the busiest's, and the milliseconds to plan."""
    rows, limit = global_batch(pairs, workload, ranks), plan.Limit(workload.micro_batch)

    def loads():
        units = plan.make_units(rows, limit)
        units = plan.split_units(units, rows, limit, ranks) if len(units) < ranks else units
        return [sum(units[index].cost for index in assigned) for assigned in plan.assign_to_ranks(units, ranks)]

    tokens, milliseconds = timed(loads)
    return np.mean(tokens) / max(tokens), milliseconds


def measure_reading(texts, workload, ranks):
    """Every rank reads all of a batch's raw rows and takes their fingerprint, though it encodes only its share."""
    table, total = source.Table("rows", texts), ranks * workload.rows // workload.group
    return timed(lambda: source.fingerprint(table.take(number % len(texts) for number in range(total))))[1]


def make_trainer(texts, pairs, tokenizer, workload, folder):
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **shape))
    config = {"max_steps": RECORDED, "save_strategy": "no", "disable_tqdm": True, "log_level": "error"}
    config |= {"global_batch_size": workload.rows, "per_device_train_batch_size": workload.micro_batch}
    stream = ({"prompt": row["question"], "completion": row["answer"]} for row in texts)
    common = {"model": model, "processing_class": tokenizer}
    if workload.group == 1:
        return abreast.SFTTrainer(args=abreast.SFTConfig(folder, **config), train_dataset=stream, **common)
    rng = random.Random(0)

    def answers(prompts, _):
        """People's answers stand in for a model's, which would have to be trained first."""
        questions, replies = {text: tokenizer.encode(text) for text in prompts}, rng.choices(pairs, k=len(prompts))
        return {
            "prompt_ids": [questions[text] for text in prompts],
            "completion_ids": [reply for _, reply in replies],
            "logprobs": [[-rng.random() for _ in reply] for _, reply in replies],
        }

    return abreast.GRPOTrainer(
        args=abreast.GRPOConfig(folder, num_generations=workload.group, **config),
        train_dataset=({"prompt": row["prompt"]} for row in stream),
        reward_funcs=lambda completions, **_: [len(text) for text in completions],
        rollout_func=answers,
        **common,
    )


def record(trainer):
    """By the exchange's label, the payload of each step."""
    sent = defaultdict(list)

    def spy(value, label):
        sent[label].append(pickle.dumps(value))
        return [value]

    with mock.patch.object(sync, "gather_objects", spy), redirect_stdout(None):
        trainer.train()
    return {label: payloads[:RECORDED] for label, payloads in sent.items() if len(payloads) >= RECORDED}


def unpickle(payloads):
    """As `gather_objects` does it, without the garbage collector."""
    gc.disable()
    try:
        return [pickle.loads(payload) for payload in payloads]
    finally:
        gc.enable()


def measure_exchanges(recorded, ranks):
    """By label: the bytes that reach a rank, and its milliseconds to read them."""
    costs = {}
    for label, steps in recorded.items():
        payloads = list(itertools.islice(itertools.cycle(steps), ranks))
        values, milliseconds = timed(lambda payloads=payloads: unpickle(payloads))
        if label == "merge metrics":
            parts = [part for _, units in values for unit in units.values() for part in unit]
            milliseconds += timed(lambda parts=parts: combine(parts))[1]
        costs[label] = sum(map(len, payloads)), milliseconds
    return costs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path, help="JSONL with the fields question and answer")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 128, 1024])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.tokenizer)
    texts = [json.loads(line) for line in flags.rows.read_text().splitlines()]
    pairs = [(tokenizer.encode(row["question"]), tokenizer.encode(row["answer"])) for row in texts]
    print(f"Tokens in a row: {np.percentile([len(a) + len(b) for a, b in pairs], [0, 50, 100])} (least, median, most)")
    for workload in WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            recorded = record(make_trainer(texts, pairs, tokenizer, workload, folder))
        print(f"\n{workload.name}: {workload.rows} rows for each rank, {workload.micro_batch} to a micro-batch")
        for ranks in flags.ranks:
            balance, planning = measure_plan(pairs, workload, ranks)
            print(f"{ranks:6} ranks: balance {balance:.3f}, planned in {planning:.1f} ms")
            print(f"{'':14}raw rows: read in {measure_reading(texts, workload, ranks):.1f} ms")
            for label, (size, reading) in measure_exchanges(recorded, ranks).items():
                print(f"{'':14}{label}: {size / 1e6:.3f} MB, read in {reading:.1f} ms")


if __name__ == "__main__":
    main()
