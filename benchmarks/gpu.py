"""The GPU tests, and then abreast against a plain padded transformers loop: `python -m benchmarks.gpu`.

It runs offline, on a model of Qwen2-0.5B's shape with random weights, and needs neither `datasets` nor TRL.
`--rehearse` runs the same code on a CPU, with a tiny model.
"""

import argparse
import gc
import subprocess
import sys
import tempfile
import time

import numpy as np
import tokenizers
import torch
import transformers

import abreast
from benchmarks import head_memory

QWEN2 = {"vocab_size": 151_936, "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
TINY = {"vocab_size": 500, "hidden_size": 56, "intermediate_size": 64, "num_hidden_layers": 2}
TESTS = ["tests/gpu", "tests/model", "tests/rollout/test_sampler.py", "tests/guard/test_torchrun.py"]
STEPS, MICRO_BATCH, GROUP, PROMPTS, SFT_ROWS = 4, 8, 8, 4, 64


class Benchmark:
    def __init__(self, rehearse):
        self.device, self.shape = torch.device("cpu" if rehearse else "cuda"), TINY if rehearse else QWEN2
        self.scale = 8 if rehearse else 1  # by which texts are shorter
        words = {str(number): number for number in range(self.shape["vocab_size"])}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="0"))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        self.tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, eos_token="<end>", pad_token="<end>"
        )

    def model(self):
        torch.manual_seed(0)
        heads = {"num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True}
        shape = self.shape | {"vocab_size": len(self.tokenizer)}
        return transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**shape, **heads)).to(self.device)

    def texts(self, count, typical):
        rng = np.random.default_rng(0)
        lengths = (typical * rng.lognormal(0, 0.4, count) / self.scale).astype(int) + 2
        return [rng.integers(self.shape["vocab_size"], size=length).tolist() for length in lengths]

    def train_abreast(self, kind, rows, *arguments, **config):
        """The times at which the steps end."""
        step_ends = []
        callback = transformers.TrainerCallback()
        callback.on_step_end = lambda *_, **__: step_ends.append(self.now())
        common = {"max_steps": STEPS, "per_device_train_batch_size": MICRO_BATCH, "activation_checkpointing": False}
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        with tempfile.TemporaryDirectory() as folder:
            args = getattr(abreast, f"{kind}Config")(folder, bf16=True, **common, **quiet, **config)
            inputs = {"train_dataset": rows, "processing_class": self.tokenizer, "callbacks": [callback]}
            getattr(abreast, f"{kind}Trainer")(self.model(), *arguments, args=args, **inputs).train()
        return step_ends

    def train_plain(self, batches):
        """`batches(model, step)` gives a step's padded micro-batches, each with how many tokens to score at its end."""
        model, step_ends = self.model(), []
        optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
        for step in range(STEPS):
            for ids, mask, scored in batches(model, step):
                with torch.autocast(self.device.type, torch.bfloat16):
                    logits = model(ids, mask, logits_to_keep=scored + 1, use_cache=False).logits[:, :-1]
                losses = torch.nn.functional.cross_entropy(
                    logits.float().flatten(0, 1), ids[:, -scored:].flatten(), reduction="none"
                )
                (losses * mask[:, -scored:].flatten()).mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            step_ends.append(self.now())
        return step_ends

    def pad(self, texts, side):
        batch = self.tokenizer.pad({"input_ids": texts}, padding_side=side, return_tensors="pt").to(self.device)
        return batch["input_ids"], batch["attention_mask"]

    def sft(self):
        texts = self.texts(STEPS * SFT_ROWS, 400)

        def batches(_, step):
            for start in range(step * SFT_ROWS, (step + 1) * SFT_ROWS, MICRO_BATCH):
                ids, mask = self.pad(texts[start : start + MICRO_BATCH], "right")
                yield ids, mask, ids.shape[1] - 1

        rows = [{"input_ids": text} for text in texts]
        order = {"global_batch_size": SFT_ROWS, "train_sampling_strategy": "sequential", "max_length": None}
        return lambda: self.train_abreast("SFT", rows, **order), lambda: self.train_plain(batches)

    def grpo(self, prompt, completion):
        texts, new = self.texts(STEPS * PROMPTS, prompt), completion // self.scale

        def batches(model, step):
            ids, mask = self.pad([text for text in texts[step * PROMPTS :][:PROMPTS] for _ in range(GROUP)], "left")
            with torch.no_grad(), torch.autocast(self.device.type, torch.bfloat16):
                ids = model.generate(
                    ids, attention_mask=mask, do_sample=True, top_k=0, max_new_tokens=new, pad_token_id=0
                )
            mask = torch.nn.functional.pad(mask, (0, new), value=1)
            return [(*pair, new) for pair in zip(ids.split(MICRO_BATCH), mask.split(MICRO_BATCH), strict=True)]

        def reward(completion_ids, **_):
            return [float(ids[0]) for ids in completion_ids]

        rows = [{"prompt": " ".join(map(str, text))} for text in texts]
        lengths = {"max_completion_length": new, "generation_kwargs": {"eos_token_id": -1}}
        sizes = {"global_batch_size": PROMPTS * GROUP, "num_generations": GROUP, "shuffle_dataset": False}
        return lambda: self.train_abreast("GRPO", rows, reward, **lengths, **sizes), lambda: self.train_plain(batches)

    def now(self):
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter()

    def measure(self, run):
        """Seconds a step after the first, and the peak GiB of a GPU."""
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        step_ends = run()
        peak = torch.cuda.max_memory_allocated() / 2**30 if self.device.type == "cuda" else 0
        return (step_ends[-1] - step_ends[0]) / (STEPS - 1), peak


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rehearse", action="store_true")
    rehearse, failed = parser.parse_args().rehearse, 0
    if not rehearse:
        if not torch.cuda.is_available():
            sys.exit("There is no GPU. Use --rehearse to try the benchmark on a CPU.")
        failed = subprocess.run([sys.executable, "-m", "pytest", "-q", "-k", "cuda or nccl", *TESTS]).returncode
        head_memory.main()
    benchmark = Benchmark(rehearse)
    cases = {
        "GRPO, long prompts": benchmark.grpo(1000, 64),
        "GRPO, long completions": benchmark.grpo(100, 512),
        "SFT": benchmark.sft(),
    }
    results = {name: [benchmark.measure(run) for run in runs] for name, runs in cases.items()}
    print("| Workload | Seconds a step | The plain loop's | Ratio | Peak GiB | The plain loop's |\n" + "|---" * 6 + "|")
    for name, ((seconds, peak), (plain_seconds, plain_peak)) in results.items():
        ratio = plain_seconds / seconds
        print(f"| {name} | {seconds:.2f} | {plain_seconds:.2f} | {ratio:.1f} | {peak:.1f} | {plain_peak:.1f} |")
    sys.exit(failed)


if __name__ == "__main__":
    main()
