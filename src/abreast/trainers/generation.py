"""`trainer.generate`: texts from the built-in sampler, for a script or a callback."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from abreast import guard
from abreast.configs import options
from abreast.configs.base import Config
from abreast.data.fields import Messages
from abreast.data.images import Picture
from abreast.data.keys import key
from abreast.data.prompts import PromptPreprocessor
from abreast.data.source import Record
from abreast.data.tokenizer import Encoder
from abreast.errors import InputError
from abreast.loader import encode_with_pictures
from abreast.model import loading
from abreast.model.introspection import context_limit, vocab_size
from abreast.model.network import Network, Policy
from abreast.parallel.engine import Engine
from abreast.ranks import world
from abreast.ranks.sync import require_same, run_on_all_ranks
from abreast.rollout.generator import LocalGenerator, generate
from abreast.rollout.retrying import RetryingGenerator
from abreast.rollout.sampling import Request, SamplingParams

_ROWS_IN_FLIGHT = 64  # for a config without max_rows_in_flight


def generate_texts(
    engine: Engine,
    policy: Network,
    tokenizer: PreTrainedTokenizerBase,
    args: Config,
    prompts: Sequence[str | Messages],
    num_generations: int,
    params: SamplingParams,
) -> list[list[str]]:
    """Each rank completes its share of the prompts, and all get every text. The stop tokens are the model's."""
    call = {"the prompts": prompts, "num_generations": num_generations, "the sampling settings": params}
    require_same("start generating", call, "Make the same call on every rank.")
    if not isinstance(policy, Policy):
        raise InputError("generate() is refused: a reward model writes no text.")
    if isinstance(prompts, str) or any(isinstance(prompt, dict) for prompt in prompts):
        raise InputError("generate() takes a list of prompts, each text or a list of messages. Put yours in a list.")
    if not (isinstance(num_generations, int) and num_generations > 0):
        raise InputError(f"num_generations={num_generations!r} is refused. Use a whole number of at least 1.")
    params = _checked(params)

    model, encoder = policy.model, Encoder(tokenizer)
    template_options = args.mapping("chat_template_kwargs") if hasattr(args, "chat_template_kwargs") else {}
    stop_tokens = loading.add_stop_tokens(model, tokenizer.eos_token_id, *encoder.stop_tokens(template_options))
    params = replace(params, stop_tokens=frozenset(stop_tokens), max_model_len=context_limit(model))
    preprocessor = PromptPreprocessor(encoder, vocab_size(model), context_limit(model), template_options)
    rows_in_flight = getattr(args, "max_rows_in_flight", _ROWS_IN_FLIGHT)
    generator = RetryingGenerator(LocalGenerator(params, rows_in_flight, guard.advance), engine.recovery.local)

    held: list[Picture] = []

    def request(index: int) -> Request:
        record = Record(index, {"prompt": prompts[index]})
        tokens, pictures = encode_with_pictures("prompts", preprocessor, record, skip=False)
        held.extend(pictures)
        assert isinstance(tokens, np.ndarray)
        # The same noise in every call, so that the difference between two is the model's.
        return Request(tokens, [key(args.seed, "generate", index, number) for number in range(num_generations)])

    with engine.unsharded(policy) as local_policy:

        def complete() -> list[list[str]]:
            requests = [request(index) for index in range(len(prompts))[world.share(len(prompts))]]
            groups = generate(generator, local_policy, requests) if requests else []
            return [tokenizer.batch_decode([row.tokens for row in group], skip_special_tokens=True) for group in groups]

        # A callback may call this in the middle of an update, which no signal may cut.
        by_rank = run_on_all_ranks("share the generated texts", complete, interruptible=False)
    return [texts for groups in by_rank for texts in groups]


def _checked(params: SamplingParams) -> SamplingParams:
    """A temperature of 0 takes the likeliest token."""
    options.within(params, "max_new_tokens", 1, whole=True)
    options.within(params, "temperature", 0)
    options.within(params, "top_p", 1e-6, 1)
    options.within(params, "top_k", 0, whole=True)
    return params if params.temperature else replace(params, temperature=1.0, do_sample=False)
