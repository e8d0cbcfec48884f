import pytest
import torch

from abreast import InputError
from tests import runs, tiny
from tests.processes import on_ranks, refusal_on_ranks

PROMPTS = ["the cat", tiny.turn("user", "seven green hills"), "far away"]


def test_at_temperature_zero_it_writes_what_transformers_writes():
    trainer, tokenizer = runs.sft(), tiny.tokenizer()
    ids = tokenizer("the cat", return_tensors="pt")["input_ids"]
    expected = tiny.model().generate(ids, do_sample=False, max_new_tokens=7, eos_token_id=tiny.END)[0, ids.shape[1] :]
    texts = trainer.generate(["the cat"], max_completion_length=7, temperature=0)
    assert texts == [[tokenizer.decode(expected, skip_special_tokens=True)]]


def _train_and_generate(**config):
    seen = []
    callback = runs.On(
        step_end=lambda *_: seen.append(trainer.generate(PROMPTS, num_generations=2, max_completion_length=6))
    )
    trainer = runs.preferring("DPO", arguments={"callbacks": [callback]}, max_steps=2, learning_rate=3.0, **config)
    trainer.train()
    return seen


@pytest.mark.slow
def test_a_callback_gets_the_same_texts_on_any_number_of_ranks():
    alone = _train_and_generate()
    assert alone[0] != alone[1] and len({text for group in alone[0] for text in group}) == 6
    assert on_ranks(2, lambda: _train_and_generate(fsdp=True)) == [alone, alone]


def test_generating_does_not_change_the_run():
    trainer = runs.sft()
    trainer.add_callback(runs.On(step_end=lambda *_: trainer.generate(PROMPTS, max_completion_length=3)))
    got, expected = runs.outcome(trainer), runs.outcome(runs.sft())
    assert all(torch.equal(got.end[name], weight) for name, weight in expected.end.items())


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        ("the cat", {}, "list of prompts"),
        (tiny.turn("user", "the cat"), {}, "list of prompts"),
        (PROMPTS, {"top_p": 2}, "top_p=2 is refused"),
        (PROMPTS, {"num_generations": 0}, "num_generations=0 is refused"),
    ],
)
def test_a_wrong_call_is_refused(prompts, settings, message):
    with pytest.raises(InputError, match=message):
        runs.sft().generate(prompts, **settings)


@pytest.mark.slow
def test_a_bad_prompt_is_one_error_on_every_rank():
    assert "prompts, row 1" in refusal_on_ranks(2, lambda: runs.sft().generate(["the cat", 3]))
