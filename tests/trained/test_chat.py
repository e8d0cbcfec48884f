import peft
import pytest
import torch

from abreast.trained import Chat
from tests import runs, tiny


def greedy(model, tokenizer, messages):
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    tokens = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, do_sample=False)
    return tokenizer.decode(tokens[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_a_checkpoints_adapter_streams_what_transformers_generates_in_the_trained_template(kind, tmp_path):
    (tmp_path / "own.jinja").write_text("seven hills" + tiny.TEMPLATE)
    config = {"chat_template_path": "own.jinja", "save_strategy": "steps", "save_steps": 1, "learning_rate": 1.0}
    lora = {"peft_config": peft.LoraConfig(target_modules="all-linear")}
    trainer = runs.sft(None, tiny.saved(tiny.model(kind), "base"), lora, max_steps=1, **config)
    trainer.train()
    chat, messages = Chat("out", system="the mat", max_completion_length=12), tiny.turn("system", "the mat")
    for prompt in ("the cat", "ran far"):
        messages += tiny.turn("user", prompt)
        expected, pieces = greedy(trainer.model.eval(), trainer.processing_class, messages), []
        assert chat.send(prompt, pieces.append) == "".join(pieces) == expected
        assert len(pieces) > 3
        messages += tiny.turn("assistant", expected)
    assert chat.messages == messages
    chat.reset()
    assert chat.messages == messages[:1]


def test_the_seed_decides_the_samples_and_plain_text_has_no_history():
    def answers(seed):
        chat = Chat("model", as_chat=False, temperature=1.0, seed=seed, max_completion_length=8)
        return chat.send("the cat"), chat.send("the cat"), chat.messages

    tiny.saved(tiny.model(), "model")
    first, second, messages = answers(0)
    assert (first, second, []) == answers(0) != answers(1)
    assert first != second and not messages
