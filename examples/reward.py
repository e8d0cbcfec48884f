"""A reward model from pairs of reviews. Pass the saved folder as `reward_funcs` to GRPO, RLOO or PPO."""

import reviews

from abreast import RewardConfig, RewardTrainer

args = RewardConfig(output_dir="out/reward", global_batch_size=16, num_train_epochs=1, save_strategy="no")
held_out = reviews.pairs(reviews.HELD_OUT, 128)
trainer = RewardTrainer(
    "distilbert/distilbert-base-uncased", args, train_dataset=reviews.pairs(), eval_dataset=held_out
)
before = trainer.evaluate()["eval_accuracy"]
trainer.train()
after = trainer.evaluate()["eval_accuracy"]
trainer.accelerator.print(f"before: accuracy {before:.2f}\nafter: accuracy {after:.2f}")
trainer.save_model()
