"""RLOO against a sentiment classifier."""

import reviews

from abreast import RLOOConfig, RLOOTrainer

args = RLOOConfig(
    output_dir="out/rloo",
    global_batch_size=32,
    per_device_train_batch_size=16,
    num_generations=4,
    max_completion_length=12,
    learning_rate=1e-4,
    beta=0.01,
    max_steps=12,
    save_strategy="no",
)
trainer = RLOOTrainer(reviews.MODEL, reviews.positivity, args, train_dataset=reviews.prompts())
reviews.report("before", trainer.model)
trainer.train()
reviews.report("after", trainer.model)
trainer.save_model()
