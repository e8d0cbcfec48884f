"""PPO from your own loop, against a sentiment classifier."""

import reviews
import torch
from transformers import AutoTokenizer

from abreast import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer
from abreast.core import LengthSampler

config = PPOConfig(model_name=reviews.MODEL, learning_rate=1e-4, global_batch_size=32, ppo_epochs=2, init_kl_coef=0.05)
model = AutoModelForCausalLMWithValueHead.from_pretrained(config.model_name)
tokenizer = AutoTokenizer.from_pretrained(config.model_name)
tokenizer.pad_token = tokenizer.eos_token

rows = [
    {"query": row["prompt"], "input_ids": torch.tensor(tokenizer.encode(row["prompt"]))} for row in reviews.prompts()
]
trainer = PPOTrainer(config, model, None, tokenizer, dataset=rows)
sampling = {"length_sampler": LengthSampler(6, 14), "do_sample": True, "top_k": 0.0, "top_p": 1.0}

reviews.report("before", model)
for _ in range(6):
    for batch in trainer.dataloader:
        responses = trainer.generate(batch["input_ids"], return_prompt=False, **sampling)
        batch["response"] = tokenizer.batch_decode(responses, skip_special_tokens=True)
        # The reward is the classifier's logit, which does not saturate as its probability does.
        rewards = reviews.positive_scores(batch["query"], batch["response"], function_to_apply="none")
        stats = trainer.step(batch["input_ids"], responses, rewards)
        trainer.log_stats(stats, batch, rewards)
reviews.report("after", model)
trainer.save_pretrained("out/ppo")
