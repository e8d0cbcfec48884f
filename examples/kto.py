"""KTO on reviews that are each labelled good or bad."""

import reviews

from abreast import KTOConfig, KTOTrainer

rows = [
    {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
    for pair in reviews.pairs(count=128)
    for side in ("chosen", "rejected")
]
args = KTOConfig(output_dir="out/kto", global_batch_size=32, num_train_epochs=1, learning_rate=1e-4, save_strategy="no")
trainer = KTOTrainer(reviews.MODEL, args=args, train_dataset=rows)
reviews.report("before", trainer.model)
trainer.train()
reviews.report("after", trainer.model)
trainer.save_model()
