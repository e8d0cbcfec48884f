"""Starts that micro-batches share, and gradients that are summed while the backward pass goes on."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from abreast.data import stems
from abreast.loop import passes
from abreast.model import products
from abreast.model.network import Network
from abreast.ranks import overlap
from tests import runs, tiny
from tests.processes import on_ranks

SYSTEM, EXAMPLES = 40, 70


def rows(trained_from):
    """A system prompt for all, one of two sets of worked examples, and a question and answer of each row's own."""
    draw = np.random.default_rng(0)
    system, *examples = (draw.integers(5, 200, length).tolist() for length in (SYSTEM, EXAMPLES, EXAMPLES))
    texts = [system + examples[n % 2] + [200 + n, *draw.integers(5, 200, 9).tolist()] for n in range(8)]
    return [{"input_ids": text, "labels": [-100] * trained_from + text[trained_from:]} for text in texts]


def counted(trainer):
    tokens = []
    trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: tokens.append(ids[0].numel()))
    return runs.outcome(trainer), sum(tokens)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("trained_from", [0, SYSTEM + 9, SYSTEM + EXAMPLES + 4])
def test_a_step_computes_each_token_of_its_tree_once(kind, trained_from, monkeypatch):
    def make():
        return runs.sft(rows(trained_from), tiny.model(kind), max_steps=1, per_device_train_batch_size=1)

    monkeypatch.setattr(passes, "PASS_COST", dict.fromkeys(passes.PASS_COST, 1))
    shared, tokens = counted(make())
    assert tokens == SYSTEM + 2 * EXAMPLES + 8 * 9  # nothing reads a row's last token
    monkeypatch.setattr(Network, "shares_prefixes", False)
    apart, tokens = counted(make())
    assert tokens == 8 * (SYSTEM + EXAMPLES + 9)
    runs.assert_same(apart, shared)


def test_rows_with_the_same_examples_share_micro_batches(monkeypatch):
    monkeypatch.setattr(passes, "PASS_COST", dict.fromkeys(passes.PASS_COST, 1))
    assert counted(runs.sft(rows(0), max_steps=1))[1] == SYSTEM + 2 * EXAMPLES + 8 * 9


def test_groups_share_their_prompts_start_in_sampling_and_in_training(monkeypatch):
    monkeypatch.setattr(passes, "PASS_COST", dict.fromkeys(passes.PASS_COST, 1))
    prompts = ["the cat sat on a mat " * 6 + word + " ran far" for word in ("seven", "green")]
    first, second = (tiny.tokenizer()(prompt)["input_ids"] for prompt in prompts)
    tree = len(first) + len(second) - 2 - stems.common_length(first, second)
    _, tokens = counted(runs.grpo([{"prompt": prompt} for prompt in prompts], max_completion_length=1))
    # A prompt's last token is decoded by each of 8 rows, and trained on in each of 4 micro-batches.
    assert tokens == (tree + 8) + (tree + 4)


def test_the_last_block_computes_only_the_places_that_count():
    trainer, widths = runs.sft(rows(SYSTEM + EXAMPLES + 4)[:1], max_steps=1, activation_checkpointing=False), []
    for block in trainer.model.model.layers:
        block.mlp.down_proj.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    trainer.train()
    assert widths == [SYSTEM + EXAMPLES + 9, 6]


@given(st.lists(st.lists(st.sampled_from([0, 1]), max_size=4), max_size=8), st.sampled_from([1, 30, 1000]))
def test_a_trunk_is_the_start_of_every_stem_beneath_it(words, least_saved):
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

    assert sorted(leaves(stems.nest(texts, least_saved), [])) == list(texts)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("least", [1, products.LEAST_ELEMENTS])
def test_buckets_are_sent_during_the_last_backward_pass_and_are_whole(tied, least):
    def work():
        products.LEAST_ELEMENTS = least  # from which layers add to their gradients in place
        start, during = overlap.Sums.start, []
        overlap.Sums.start = lambda *given: (during.append(torch._C._current_graph_task_id() >= 0), start(*given))
        model = tiny.model(tie_word_embeddings=tied)
        return runs.outcome(runs.grpo(None, model, max_steps=1, ddp_bucket_cap_mb=0.005)), during

    got, during = on_ranks(2, work)[1]
    assert len(during) > 10 and all(during)
    runs.assert_same(runs.outcome(runs.grpo(None, tiny.model(tie_word_embeddings=tied), max_steps=1)), got)


def test_a_prefix_through_which_nothing_trains():
    def work():
        model = tiny.model()
        model.model.requires_grad_(False)
        return runs.outcome(runs.grpo(None, model, max_steps=1))

    runs.assert_same(work(), on_ranks(2, work)[0])
