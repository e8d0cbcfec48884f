"""A sequence classifier as a reward function."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from abreast.data.chat import DroppedError
from abreast.data.fields import Messages, parse_messages, parse_text_or_messages
from abreast.data.tokenizer import Encoder
from abreast.errors import InputError
from abreast.log import logger
from abreast.model.oom import Fit, LocalRetries, OutOfMemory, is_out_of_memory

_LIMIT = "rows for a reward model"


class RewardModel:
    """Scores each prompt and completion as one text. The reward is the model's first output."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        batch_size: int,
        template_options: dict[str, object],
        name: str = "",
    ) -> None:
        self.__name__ = Path(name or model.config.name_or_path or "").name or type(model).__name__
        self.model = model.eval()
        self.tokenizer = tokenizer
        self._encoder = Encoder(tokenizer)
        self._batch_size = 1 if tokenizer.pad_token_id is None else batch_size  # one row needs no padding
        self.retries = LocalRetries(Fit(), exact=False)  # a trainer puts its own here
        self._template_options = template_options
        self._warned = False
        # RewardTrainer marks the models that it trained on texts ending in EOS.
        self._adds_eos = any(saved.get("scores_closed_text") for saved in (vars(model.config), tokenizer.init_kwargs))
        # A decoder finds each row's last token by this id.
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        if model.config.num_labels != 1:
            labels = cast(dict[int, str], model.config.id2label)
            logger.warning(
                f"The reward model {self.__name__} has {model.config.num_labels} outputs, and the reward is its first, "
                f"{labels[0]!r}. To use another, call the model from a reward function."
            )

    def __call__(self, prompts: list[str | Messages], completions: list[str | Messages]) -> list[float]:
        encoded = [self._encode(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]
        rewards: list[float] = []
        while rows := encoded[len(rewards) : len(rewards) + self.retries.fit.limit(_LIMIT, self._batch_size)]:
            try:
                rewards += self._score(rows)
                self.retries.succeeded(_LIMIT)
                continue
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            if not self.retries.halve(_LIMIT, len(rows)):
                longest = max(rows, key=len)
                raise OutOfMemory(
                    f"The reward model {self.__name__} ran out of memory on {{row}}, which has {len(longest):,} "
                    "tokens with its completion. Lower max_completion_length or per_device_eval_batch_size.",
                    np.array(longest),
                )
        return rewards

    @torch.no_grad()
    def _score(self, rows: list[list[int]]) -> list[float]:
        input_ids = pad_sequence(
            [*map(torch.tensor, rows)], batch_first=True, padding_value=self.tokenizer.pad_token_id or 0
        )
        input_ids = input_ids.to(self.model.device)
        mask = torch.arange(input_ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
        return self.model(input_ids=input_ids, attention_mask=mask.to(input_ids)).logits[:, 0].float().tolist()

    def prompt_check(self) -> Callable[[Messages], None]:
        """A function that raises if this model's chat template cannot render a prompt. Make one for each thread."""
        return functools.partial(self._check_prompt, Encoder(self.tokenizer))

    def _check_prompt(self, encoder: Encoder, prompt: Messages) -> None:
        messages = [*prompt, {"role": "assistant", "content": "a"}]
        try:
            encoder.encode_for_reward(messages, len(prompt), self._template_options)
        except InputError as error:
            raise InputError(f"the reward model {self.__name__} cannot read it: {error}") from None

    def _encode(self, prompt: str | Messages, completion: str | Messages) -> list[int]:
        if isinstance(prompt, str):
            assert isinstance(completion, str)
            return self._encode_text(prompt + completion)
        try:
            messages = parse_text_or_messages("prompt", prompt)
            assert not isinstance(messages, str) and not isinstance(completion, str)
            return self._encode_chat(messages, completion)
        except InputError as error:
            raise InputError(f"The reward model {self.__name__} cannot read a completion: {error}") from None

    def _encode_text(self, text: str) -> list[int]:
        if self._adds_eos:
            return self._encoder.encode_text(text, add_eos=True).tolist()
        ids = self.tokenizer(text, truncation=True)["input_ids"]
        return ids[1:] if ids[:2] == [self.tokenizer.bos_token_id] * 2 else ids

    def _encode_chat(self, prompt: Messages, completion: Messages) -> list[int]:
        try:
            messages = prompt + parse_messages("completion", completion)
            return self._encoder.encode_for_reward(messages, len(prompt), self._template_options).tolist()
        except InputError as error:
            # Prompts were checked before training, and whatever the policy generates must not end the run.
            ids = self._encoder.encode_unchecked(prompt + completion, self._template_options)
            if not self._warned:
                reason = f"{error.loss}." if isinstance(error, DroppedError) else error
                logger.warning(f"The reward model {self.__name__} may not see all of a completion: {reason}")
            self._warned = True
            return ids
