"""The fork server's imports, which spare each rank the slow ones."""

import os

os.environ.update(
    OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", HF_HUB_DISABLE_PROGRESS_BARS="1", DS_ACCELERATOR="cpu"
)

import gc
from contextlib import suppress

import datasets  # noqa: F401
import peft  # noqa: F401
import transformers

import abreast
from tests import runs, tiny  # noqa: F401

with suppress(ImportError):  # where it is installed, saving any model imports it
    import deepspeed  # noqa: F401
for name in abreast.__all__:
    getattr(abreast, name)
for name in ("Trainer", "LlamaForCausalLM", "GPT2LMHeadModel"):
    getattr(transformers, name)
gc.freeze()
