"""GRPO teaches a chat model to answer in about eight words. Run it with `python`, or under any launcher."""

import json
from pathlib import Path

from abreast import GRPOConfig, GRPOTrainer

lines = (Path(__file__).parent / "data" / "questions.jsonl").read_text().splitlines()
rows = [
    {"prompt": [{"role": "user", "content": json.loads(line)["question"] + " Answer in one short sentence."}]}
    for line in lines
]


def eight_words(completions, **kwargs):
    return [-abs(8 - len(completion[0]["content"].split())) for completion in completions]


args = GRPOConfig(
    output_dir="out/quickstart",
    global_batch_size=16,
    max_completion_length=24,
    learning_rate=3e-5,
    max_steps=16,
    logging_steps=2,
    activation_checkpointing=False,
    save_strategy="no",
)
trainer = GRPOTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", eight_words, args, train_dataset=rows)
trainer.train()
trainer.save_model()
