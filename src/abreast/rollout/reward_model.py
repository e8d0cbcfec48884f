"""A sequence classifier as a reward function."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from abreast.data import conversation
from abreast.data.chat.writer import DroppedError
from abreast.data.fields import Messages
from abreast.data.tokenizer import Encoder
from abreast.errors import InputError
from abreast.log import logger


class RewardModel:
    """Scores the prompt and completion together, with the model's first output."""

    def __init__(
        self, model: Any, tokenizer: Any, batch_size: int, template_options: dict[str, Any], name: str = ""
    ) -> None:
        self.model, self._tokenizer, self._encoder = model.eval(), tokenizer, Encoder(tokenizer)
        self._warned = False
        self._batch_size, self._template_options = batch_size, template_options
        self.__name__ = Path(name or model.config.name_or_path).name or type(model).__name__
        self._closes = any(saved.get("scores_closed_text") for saved in (vars(model.config), tokenizer.init_kwargs))
        # A decoder finds each row's last token by this id.
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        if model.config.num_labels != 1:
            logger.warning(
                f"The reward model {self.__name__} has {model.config.num_labels} outputs, and the reward is its first, "
                f"{model.config.id2label[0]!r}. To use another, call the model from a reward function."
            )

    def __call__(self, prompts: list[Any], completions: list[Any]) -> list[float]:
        texts = [self._encode(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]
        rewards = []
        for start in range(0, len(texts), self._batch_size):
            rows = [torch.tensor(ids) for ids in texts[start : start + self._batch_size]]
            ids = torch.nn.utils.rnn.pad_sequence(rows, True, self._tokenizer.pad_token_id).to(self.model.device)
            mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
            with torch.no_grad():
                rewards += self.model(input_ids=ids, attention_mask=mask.to(ids)).logits[:, 0].float().tolist()
        return rewards

    def prompt_check(self) -> Callable[[Messages], None]:
        """A function, for any one thread, that raises if this model's chat template cannot write a prompt."""
        return functools.partial(self._check, Encoder(self._tokenizer))

    def _check(self, encoder: Encoder, prompt: Messages) -> None:
        try:
            encoder.scored([*prompt, {"role": "assistant", "content": "a"}], len(prompt), self._template_options)
        except InputError as error:
            raise InputError(f"the reward model {self.__name__} cannot read it: {error}") from None

    def _encode(self, prompt: Any, completion: Any) -> list[int]:
        if isinstance(prompt, str) and self._closes:
            return self._encoder.text(prompt + completion, close=True)  # as RewardTrainer taught it
        if isinstance(prompt, str):
            ids = self._tokenizer(prompt + completion, truncation=True)["input_ids"]
            return ids[1:] if ids[:2] == [self._tokenizer.bos_token_id] * 2 else ids
        try:
            return self._chat(conversation.text_or_messages("prompt", prompt), completion)
        except InputError as error:
            raise InputError(f"The reward model {self.__name__} cannot read a completion: {error}") from None

    def _chat(self, prompt: Any, completion: Messages) -> list[int]:
        """Prompts are checked beforehand. What the policy happens to write must not end the run."""
        try:
            messages = prompt + conversation.messages("completion", completion)
            return self._encoder.scored(messages, len(prompt), self._template_options).tolist()
        except InputError as error:
            ids = self._encoder.unchecked(prompt + completion, self._template_options)
            if not self._warned:
                loss = f"{error.loss}." if isinstance(error, DroppedError) else error
                logger.warning(f"The reward model {self.__name__} may not see all of a completion: {loss}")
            self._warned = True
            return ids
