"""Prefixes that micro-batches share, and gradients that are reduced during the backward pass."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from abreast.data.plan import build_prefix_tree
from abreast.data.sample import common_length
from abreast.model.kernels import linear
from abreast.model.network import Network
from abreast.parallel import passes
from abreast.ranks.collectives import AsyncAllReduce
from tests import runs, tiny
from tests.processes import on_ranks

SYSTEM, EXAMPLES = 40, 70


def rows(trained_from):
    """A system prompt for all, one of two sets of worked examples, and a question and answer of each row's own."""
    rng = np.random.default_rng(0)
    system, *examples = (rng.integers(5, 200, length).tolist() for length in (SYSTEM, EXAMPLES, EXAMPLES))
    texts = [system + examples[n % 2] + [200 + n, *rng.integers(5, 200, 9).tolist()] for n in range(8)]
    return [{"input_ids": text, "labels": [-100] * trained_from + text[trained_from:]} for text in texts]


def train_and_count_tokens(trainer):
    tokens = []
    trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: tokens.append(ids[0].numel()))
    return runs.outcome(trainer), sum(tokens)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("trained_from", [0, SYSTEM + 9, SYSTEM + EXAMPLES + 4])
def test_a_step_computes_each_token_of_its_tree_once(kind, trained_from, monkeypatch):
    def make():
        return runs.sft(rows(trained_from), tiny.model(kind), max_steps=1, per_device_train_batch_size=1)

    monkeypatch.setattr(passes, "PASS_COST", dict.fromkeys(passes.PASS_COST, 1))
    shared, tokens = train_and_count_tokens(make())
    assert tokens == SYSTEM + 2 * EXAMPLES + 8 * 9  # nothing reads a row's last token
    monkeypatch.setattr(Network, "shares_prefixes", False)
    unshared, tokens = train_and_count_tokens(make())
    assert tokens == 8 * (SYSTEM + EXAMPLES + 9)
    runs.assert_same(unshared, shared)


def test_rows_with_the_same_examples_share_micro_batches(monkeypatch):
    monkeypatch.setattr(passes, "PASS_COST", dict.fromkeys(passes.PASS_COST, 1))
    assert train_and_count_tokens(runs.sft(rows(0), max_steps=1))[1] == SYSTEM + 2 * EXAMPLES + 8 * 9


def test_groups_share_a_prompt_prefix_in_sampling_and_in_training(monkeypatch):
    monkeypatch.setattr(passes, "PASS_COST", dict.fromkeys(passes.PASS_COST, 1))
    prompts = ["the cat sat on a mat " * 6 + word + " ran far" for word in ("seven", "green")]
    first, second = (tiny.tokenizer()(prompt)["input_ids"] for prompt in prompts)
    tree = len(first) + len(second) - 2 - common_length(first, second)
    _, tokens = train_and_count_tokens(runs.grpo([{"prompt": prompt} for prompt in prompts], max_completion_length=1))
    # A prompt's last token is decoded by each of 8 rows, and trained on in each of 4 micro-batches.
    assert tokens == (tree + 8) + (tree + 4)


def test_the_last_block_computes_only_the_loss_positions():
    trainer, widths = runs.sft(rows(SYSTEM + EXAMPLES + 4)[:1], max_steps=1, activation_checkpointing=False), []
    for block in trainer.model.model.layers:
        block.mlp.down_proj.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    trainer.train()
    assert widths == [SYSTEM + EXAMPLES + 9, 6]


@given(st.lists(st.lists(st.sampled_from([0, 1]), max_size=4), max_size=8), st.sampled_from([1, 30, 1000]))
def test_a_shared_prefix_starts_every_text_beneath_it(words, least_saved):
    texts = {number: np.repeat(np.array(word, np.int32), 16) for number, word in enumerate(words)}

    def leaves(branches, start):
        for branch in branches:
            tokens = texts[branch] if isinstance(branch, int) else branch.tokens
            assert tokens[: len(start)].tolist() == start
            if isinstance(branch, int):
                yield branch
            else:
                beneath = list(leaves(branch.branches, tokens.tolist()))
                assert (len(tokens) - len(start)) * (len(beneath) - 1) >= least_saved
                yield from beneath

    assert sorted(leaves(build_prefix_tree(texts, least_saved), [])) == list(texts)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("least", [1, linear.ONEDNN_MIN_ELEMENTS])
@pytest.mark.slow
def test_buckets_are_sent_during_the_last_backward_pass_and_are_whole(tied, least):
    def work():
        linear.ONEDNN_MIN_ELEMENTS = least  # from which layers add to their gradients in place
        start, in_backward = AsyncAllReduce.start, []

        def record_and_start(self, tensor):
            in_backward.append(torch._C._current_graph_task_id() >= 0)
            start(self, tensor)

        AsyncAllReduce.start = record_and_start
        model = tiny.model(tie_word_embeddings=tied)
        return runs.outcome(runs.grpo(None, model, max_steps=1, ddp_bucket_cap_mb=0.005)), in_backward

    got, in_backward = on_ranks(2, work)[1]
    assert len(in_backward) > 10 and all(in_backward)
    runs.assert_same(runs.outcome(runs.grpo(None, tiny.model(tie_word_embeddings=tied), max_steps=1)), got)


@pytest.mark.slow
def test_a_prefix_without_trainable_weights_gives_the_same_run():
    def work():
        model = tiny.model()
        model.model.requires_grad_(False)
        return runs.outcome(runs.grpo(None, model, max_steps=1))

    runs.assert_same(work(), on_ranks(2, work)[0])
