import dataclasses

import numpy as np
import pytest
import torch
import transformers

from abreast.model import probe
from abreast.rollout import sampler
from abreast.rollout.sampling import Request, SamplingParams, Sequence, extend
from tests import tiny
from tests.model.test_policy import DEVICES

# So many tokens stop a row that rows end at all lengths.
SAMPLING = SamplingParams(max_new_tokens=14, stop_tokens=frozenset(range(30)), temperature=0.9)


def requests():
    draw = np.random.default_rng(1)
    shapes = [(11, 3), (1, 2), (23, 4), (4, 1), (9, 3)]
    return [
        Request(draw.integers(5, tiny.VOCABULARY, length).astype(np.int32), [100 * length + n for n in range(count)])
        for length, count in shapes
    ]


def complete(policy, sampling=SAMPLING, most_rows=6, asked=None):
    groups = sampler.complete(policy, asked or requests(), sampling, most_rows, lambda: None)
    return [draft for group in groups for draft in group]


def one_at_a_time(model, sampling=SAMPLING):
    """No cache, no batch: a whole forward pass for each token."""
    drafts = [Sequence(request.prompt, key) for request in requests() for key in request.keys]
    for draft in drafts:
        while not draft.finished(sampling):
            with torch.no_grad():
                extend([draft], tiny.log_probs(model, [*draft.prompt, *draft.tokens])[-1:], sampling)
    return drafts


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [*tiny.FLAT, *tiny.PADDED])
def test_completions_are_those_of_the_plain_model_whatever_was_saved_with_it(kind, device):
    model = tiny.model(kind).to(device)
    model.generation_config.update(do_sample=True, top_k=2, temperature=0.1, repetition_penalty=3.0, min_new_tokens=9)
    got, expected = complete(probe.serve(model)), one_at_a_time(model)
    assert len({len(draft.tokens) for draft in expected}) > 2
    assert [draft.tokens for draft in got] == [draft.tokens for draft in expected]
    assert [draft.entropy for draft in got] == [pytest.approx(draft.entropy, abs=1e-4) for draft in expected]


@pytest.mark.parametrize("most_rows", [1, 3, 100])
def test_a_completion_does_not_depend_on_its_neighbours(most_rows):
    policy, long = probe.serve(tiny.model()), dataclasses.replace(SAMPLING, max_new_tokens=90, stop_tokens={1, 2, 3})
    assert [d.tokens for d in complete(policy, long, most_rows)] == [d.tokens for d in complete(policy, long)]


def test_prompts_are_computed_once_finished_rows_leave_and_waiting_ones_join():
    policy, calls = probe.serve(tiny.model()), []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: calls.append(ids[0].numel()))
    drafts = complete(policy)
    assert sum(calls) == sum(len(r.prompt) - 1 for r in requests()) + sum(len(draft.tokens) for draft in drafts)

    calls.clear()
    short = [Request(np.array([7], np.int32), [key]) for key in range(20)]
    complete(policy, most_rows=4, asked=short)
    assert calls == sorted(calls, reverse=True)
    assert calls[0] == 4


def test_a_completion_ends_with_the_models_positions():
    sampling = SamplingParams(max_new_tokens=500, stop_tokens=frozenset(), context=128)
    assert {len(d.prompt) + len(d.tokens) for d in complete(probe.serve(tiny.model("gpt2")), sampling)} == {128}


def frequencies(logits, count=20_000, history=(), **options):
    drafts = [Sequence(np.array([0]), key, list(history)) for key in range(count)]
    extend(drafts, logits.expand(count, -1), SamplingParams(99, frozenset({3}), **options))
    return torch.bincount(torch.tensor([draft.tokens[-1] for draft in drafts]), minlength=len(logits)) / count


LOGITS = torch.tensor([1.0, 0.3, -1.0, 2.0, 0.0, -3.0, 1.5, 0.7, -0.2, 0.9, -0.5])


@pytest.mark.parametrize(
    ("options", "processor"),
    [
        ({"temperature": 0.6}, transformers.TemperatureLogitsWarper(0.6)),
        ({"top_k": 3}, transformers.TopKLogitsWarper(3)),
        ({"top_p": 0.6}, transformers.TopPLogitsWarper(0.6)),
        ({"min_p": 0.3}, transformers.MinPLogitsWarper(0.3)),
        ({"repetition_penalty": 2.0}, transformers.RepetitionPenaltyLogitsProcessor(2.0)),
        ({"min_new_tokens": 2}, transformers.SuppressTokensLogitsProcessor([3])),
        ({"suppress_tokens": (0, 6)}, transformers.SuppressTokensLogitsProcessor([0, 6])),
        ({"do_sample": False}, transformers.TopKLogitsWarper(1)),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(options, processor):
    expected = processor(torch.tensor([[0, 6]]), LOGITS[None].clone())[0].softmax(-1)
    got = frequencies(LOGITS, history=[6], **options)
    assert ((got - expected).abs() <= 4 * (expected * (1 - expected) / 20_000).sqrt()).all()


def test_positions_have_independent_noise():
    drafts = [Sequence(np.array([0]), key) for key in range(4000)]
    for _ in range(2):
        extend(drafts, torch.zeros(4000, 4), SamplingParams(9, frozenset()))
    pairs = torch.bincount(torch.tensor([4 * draft.tokens[0] + draft.tokens[1] for draft in drafts]), minlength=16)
    assert pairs.min() > 190
    assert pairs.max() < 310
