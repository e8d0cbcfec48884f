"""GRPO against a sentiment classifier."""

import reviews

from abreast import GRPOConfig, GRPOTrainer

args = GRPOConfig(
    output_dir="out/grpo",
    global_batch_size=32,
    per_device_train_batch_size=16,
    max_completion_length=12,
    learning_rate=1e-4,
    beta=0.04,
    max_steps=12,
    save_strategy="no",
)
trainer = GRPOTrainer(reviews.MODEL, reviews.positivity, args, train_dataset=reviews.prompts())
reviews.report("before", trainer.model)
trainer.train()
reviews.report("after", trainer.model)
trainer.save_model()
