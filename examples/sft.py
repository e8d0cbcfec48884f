"""SFT on positive reviews."""

import reviews

from abreast import SFTConfig, SFTTrainer

rows = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in reviews.pairs()]
args = SFTConfig(output_dir="out/sft", global_batch_size=32, num_train_epochs=1, learning_rate=1e-4, save_strategy="no")
trainer = SFTTrainer(reviews.MODEL, args, train_dataset=rows)
reviews.report("before", trainer.model)
trainer.train()
reviews.report("after", trainer.model)
trainer.save_model()
