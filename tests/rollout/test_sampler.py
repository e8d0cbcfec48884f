import dataclasses

import numpy as np
import pytest
import torch
import transformers

from abreast import GRPOConfig
from abreast.errors import InputError
from abreast.model import probe
from abreast.rollout.generator import LocalGenerator, generate
from abreast.rollout.sampling import Request, SamplingParams, Sequence, StopStrings, sample_tokens
from tests import tiny
from tests.model.test_policy import DEVICES

# With this many stop tokens, sequences end at all lengths.
PARAMS = SamplingParams(max_new_tokens=14, stop_tokens=frozenset(range(30)), temperature=0.9)
KINDS = [
    pytest.param(kind, marks=() if kind in ("llama", "gemma2", "qwen3_5_text", "bloom") else pytest.mark.slow)
    for kind in (*tiny.PACKED, *tiny.PADDED)
]


def requests():
    rng = np.random.default_rng(1)
    shapes = [(11, 3), (1, 2), (23, 4), (4, 1), (9, 3)]
    return [
        Request(rng.integers(5, tiny.VOCABULARY, length).astype(np.int32), [100 * length + n for n in range(count)])
        for length, count in shapes
    ]


def complete(policy, params=PARAMS, max_num_seqs=6, batch=None):
    groups = generate(LocalGenerator(params, max_num_seqs, lambda: None), policy, batch or requests())
    return [sequence for group in groups for sequence in group]


def complete_without_cache(model, params=PARAMS):
    """No cache, no batch: a whole forward pass for each token."""
    sequences = [Sequence(request.prompt, key) for request in requests() for key in request.keys]
    for sequence in sequences:
        while not sequence.is_finished(params):
            with torch.no_grad():
                sample_tokens([sequence], tiny.log_probs(model, [*sequence.prompt, *sequence.tokens])[-1:], params)
    return sequences


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_completions_match_the_plain_model_and_ignore_its_generation_config(kind, device):
    model = tiny.model(kind).to(device)
    model.generation_config.update(do_sample=True, top_k=2, temperature=0.1, repetition_penalty=3.0, min_new_tokens=9)
    got, expected = complete(probe.probe_policy(model)), complete_without_cache(model)
    assert len({len(sequence.tokens) for sequence in expected}) > 2
    assert [sequence.tokens for sequence in got] == [sequence.tokens for sequence in expected]
    assert [sequence.entropy for sequence in got] == [
        pytest.approx(sequence.entropy, abs=1e-4) for sequence in expected
    ]


@pytest.mark.parametrize("max_num_seqs", [1, 3, 100])
@pytest.mark.slow
def test_a_completion_does_not_depend_on_its_batch(max_num_seqs):
    policy, long = (
        probe.probe_policy(tiny.model()),
        dataclasses.replace(PARAMS, max_new_tokens=90, stop_tokens={1, 2, 3}),
    )
    assert [s.tokens for s in complete(policy, long, max_num_seqs)] == [s.tokens for s in complete(policy, long)]


def test_prompts_are_computed_once_finished_rows_leave_and_waiting_ones_join():
    policy, calls = probe.probe_policy(tiny.model()), []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: calls.append(ids[0].numel()))
    sequences = complete(policy)
    assert sum(calls) == sum(len(r.prompt) - 1 for r in requests()) + sum(
        len(sequence.tokens) for sequence in sequences
    )

    calls.clear()
    short = [Request(np.array([7], np.int32), [key]) for key in range(20)]
    complete(policy, max_num_seqs=4, batch=short)
    assert calls == sorted(calls, reverse=True)
    assert calls[0] == 4


@pytest.mark.parametrize("kind", ["qwen3_5_text", "falcon_h1"])
def test_a_second_turn_goes_on_from_the_rows_state(kind):
    model, calls = tiny.model(kind), []
    policy = probe.probe_policy(model)
    sequences = [Sequence(np.arange(5, 25), key) for key in range(4)]
    params = dataclasses.replace(PARAMS, max_new_tokens=200)
    hook = model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: calls.append(ids[0].numel()))
    with hook, LocalGenerator(params, 6, lambda: None).session(policy, sequences) as run_turn:
        run_turn([sequences], lambda _: True)
        for sequence in sequences:
            sequence.append_tool_result([40, 41])
        run_turn([[sequence] for sequence in sequences], lambda _: False)
    assert sum(calls) == 19 + sum(len(sequence.tokens) for sequence in sequences)
    for sequence in sequences:
        expected = tiny.log_probs(model, sequence.all_tokens, params.temperature)[19:-1]
        generated = np.delete(np.arange(len(sequence.tokens)), sequence.tool_spans[0])
        chosen = expected[generated, np.array(sequence.tokens)[generated]]
        assert sequence.log_probs == pytest.approx(chosen.tolist(), abs=1e-4)


@pytest.mark.slow
def test_a_completion_ends_at_max_model_len():
    params = SamplingParams(max_new_tokens=500, stop_tokens=frozenset(), max_model_len=128)
    assert {len(s.prompt) + len(s.tokens) for s in complete(probe.probe_policy(tiny.model("gpt2")), params)} == {128}


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_a_completion_ends_with_the_token_that_completes_a_stop_string(kind):
    policy, tokenizer = probe.probe_policy(tiny.model(kind)), tiny.tokenizer()
    params = dataclasses.replace(PARAMS, stop_tokens=frozenset())
    whole = [sequence.tokens for sequence in complete(policy, params)]
    texts = (tokenizer.decode(tokens[start : start + 2]) for tokens in whole for start in range(2, 9))
    strings = [text for text in texts if text.isascii()][::3]

    def cut(tokens):
        ends = (end for end in range(1, 15) if any(string in tokenizer.decode(tokens[:end]) for string in strings))
        return tokens[: next(ends, None)]

    params = dataclasses.replace(params, stop_strings=StopStrings(tuple(strings), tokenizer))
    sequences = complete(policy, params)
    assert [sequence.tokens for sequence in sequences] == [cut(tokens) for tokens in whole]
    assert 1 < sum(len(sequence.tokens) < 14 for sequence in sequences) < len(whole)
    assert all(sequence.is_stopped(params) for sequence in sequences if len(sequence.tokens) < 14)
    assert not params.has_filters


@pytest.mark.parametrize("strings", ["", [""], [7], {"a": 1}])
def test_stop_strings_that_are_not_text_are_refused(strings, tmp_path):
    with pytest.raises(InputError, match="stop_strings="):
        GRPOConfig(tmp_path, use_cpu=True, generation_kwargs={"stop_strings": strings}).validate()


def frequencies(logits, count=20_000, history=(), **options):
    sequences = [Sequence(np.array([0]), key, list(history)) for key in range(count)]
    sample_tokens(sequences, logits.expand(count, -1), SamplingParams(99, frozenset({3}), **options))
    return torch.bincount(torch.tensor([sequence.tokens[-1] for sequence in sequences]), minlength=len(logits)) / count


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
    sequences = [Sequence(np.array([0]), key) for key in range(4000)]
    for _ in range(2):
        sample_tokens(sequences, torch.zeros(4000, 4), SamplingParams(9, frozenset()))
    pairs = torch.bincount(
        torch.tensor([4 * sequence.tokens[0] + sequence.tokens[1] for sequence in sequences]), minlength=16
    )
    assert pairs.min() > 190
    assert pairs.max() < 310
