"""DPO on pairs of a positive and a negative review."""

import reviews

from abreast import DPOConfig, DPOTrainer

args = DPOConfig(output_dir="out/dpo", global_batch_size=32, num_train_epochs=1, learning_rate=1e-4, save_strategy="no")
trainer = DPOTrainer(reviews.MODEL, args=args, train_dataset=reviews.pairs())
reviews.report("before", trainer.model)
trainer.train()
reviews.report("after", trainer.model)
trainer.save_model()
