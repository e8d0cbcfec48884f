"""Teach SmolVLM to tell which colour is where, on pictures that this script draws. It needs `abreast[images]`."""

import random

from PIL import Image, ImageDraw
from transformers import AutoProcessor

from abreast import SFTConfig, SFTTrainer

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOURS = ["red", "green", "blue", "yellow", "purple", "orange"]
CORNERS = {"top left": (0, 0), "top right": (128, 0), "bottom left": (0, 128), "bottom right": (128, 128)}
rng = random.Random(0)


def rows():
    """A picture with a shape in each corner, and a question about each."""
    picture = Image.new("RGB", (256, 256), "white")
    pen = ImageDraw.Draw(picture)
    for (corner, (left, top)), colour in zip(CORNERS.items(), rng.sample(COLOURS, 4), strict=True):
        x, y, size = left + rng.randrange(8, 40), top + rng.randrange(8, 40), rng.randrange(48, 80)
        rng.choice([pen.ellipse, pen.rectangle])((x, y, x + size, y + size), fill=colour)
        question = {"type": "text", "text": f"Which colour is the shape at the {corner}? Answer in one word."}
        yield {
            "prompt": [{"role": "user", "content": [{"type": "image", "image": picture}, question]}],
            "completion": [{"role": "assistant", "content": colour}],
        }


def accuracy():
    """An answer is right if it names the right colour and no other, in whichever form."""
    answers = trainer.generate([row["prompt"] for row in test], temperature=0, max_completion_length=12)
    named = [[colour for colour in COLOURS if colour in answer.lower()] for (answer,) in answers]
    return sum(found == [row["completion"][0]["content"]] for found, row in zip(named, test, strict=True)) / len(test)


train, test = ([row for _ in range(pictures) for row in rows()] for pictures in (32, 16))
# One tile of 256 pixels, which gives 16 tokens. The defaults would make 17 tiles of 512.
side = {"longest_edge": 256}
processor = AutoProcessor.from_pretrained(MODEL, do_image_splitting=False, size=side, max_image_size=side)
processor.image_seq_len = 16
args = SFTConfig(
    "runs/images",
    freeze_vision_tower=True,
    global_batch_size=8,
    train_sampling_strategy="sequential",  # a picture's four questions then share its tokens
    num_train_epochs=1,
    learning_rate=1e-4,
    logging_steps=4,
    save_strategy="no",
)
trainer = SFTTrainer(MODEL, args, train_dataset=train, processing_class=processor)
before = accuracy()
trainer.train()
after = accuracy()
trainer.save_model()
if trainer.is_world_process_zero():
    print(f"Right answers to {len(test)} questions on new pictures: {before:.2f} before, {after:.2f} after.")
