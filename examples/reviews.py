"""The task that the examples share: teach distilgpt2 to write positive reviews.

The data are made here from templates. A sentiment classifier scores the results, on prompts that no example trains on.
"""

import functools
import random

import torch
import transformers

from abreast import ranks

MODEL = "distilbert/distilgpt2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

OPENINGS = ["The {} was", "I thought the {}", "Honestly, this {}", "In the end, the {}"]
TRAINED = "film,book,meal,hotel,concert,game,album,show,play,phone,trip,course,museum,cafe,series,match".split(",")  # noqa: SIM905
HELD_OUT = "novel,lecture,festival,laptop,opera,tour,sequel,dinner".split(",")  # noqa: SIM905
GOOD = ["wonderful", "a real delight", "superb", "beautifully made", "great fun", "excellent", "charming", "a joy"]
BAD = ["awful", "a real mess", "dull", "badly made", "no fun", "terrible", "tiresome", "a waste of time"]


def prompts(subjects=TRAINED):
    return [{"prompt": opening.format(subject)} for subject in subjects for opening in OPENINGS]


def pairs(subjects=TRAINED, count=256):
    rng = random.Random(0)

    def review(prompt, words):
        verb = "" if prompt.endswith("was") else " was"
        first, second = rng.sample(words, 2)
        return f"{verb} {first} and {second}."

    rows = rng.choices(prompts(subjects), k=count)
    return [{**row, "chosen": review(row["prompt"], GOOD), "rejected": review(row["prompt"], BAD)} for row in rows]


@functools.cache
def sentiment():
    return transformers.pipeline("sentiment-analysis", CLASSIFIER, top_k=None, batch_size=32)


def positive_scores(prompts, completions, **pipeline_options):
    """The classifier's score for the label "POSITIVE", for each review."""
    texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
    predictions = sentiment()(texts, **pipeline_options)
    return [next(label["score"] for label in labels if label["label"] == "POSITIVE") for labels in predictions]


def positivity(prompts, completions, **kwargs):
    """A reward function: the classifier's probability that each review is positive."""
    return positive_scores(prompts, completions)


def report(when, model):
    """On rank 0, print the mean positivity of four samples for each held-out prompt."""
    if ranks.rank() != 0:
        return
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left", pad_token="<|endoftext|>")
    texts = [row["prompt"] for row in prompts(HELD_OUT)] * 4
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(next(model.parameters()).device)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        output = model.eval().generate(
            **inputs, max_new_tokens=12, do_sample=True, top_k=0, pad_token_id=tokenizer.pad_token_id
        )
    completions = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    mean = sum(positivity(texts, completions)) / len(texts)
    print(f"{when}: positivity {mean:.2f}, as in {texts[0] + completions[0]!r}")
