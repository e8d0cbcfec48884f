"""A conversation with a trained model, on the sampler that training uses."""

from collections.abc import Callable, Mapping

import torch

from abreast.configs import options
from abreast.data.fields import Messages
from abreast.data.image_reader import reader_of
from abreast.data.keys import key
from abreast.data.pixels import Opener
from abreast.data.prompts import PromptPreprocessor
from abreast.data.tokenizer import Encoder
from abreast.errors import InputError
from abreast.model import loading
from abreast.model.introspection import context_limit, vocab_size
from abreast.model.loading import LoadOptions
from abreast.model.tokenizer import attach_image_reader, load_tokenizer
from abreast.rollout.generator import LocalGenerator
from abreast.rollout.sampling import SamplingParams, Sequence
from abreast.trained.saved import Name, SavedModel
from abreast.trainers import setup

_INCOMPLETE_CHARACTER = "\ufffd"  # what a tokenizer makes of a character whose other bytes are yet to come


class Chat:
    """Talks to a model, an adapter or a checkpoint, in the chat template that was saved with it.

    Args:
        system: A system prompt.
        as_chat: False continues each prompt as plain text, without a history. That is the default for a model without
            a chat template.
        temperature: 0 takes the likeliest token. It, `top_p` and `top_k` default to the model's generation config.
        seed: With the same prompts, it gives the same answers.
        model_init_kwargs: For `from_pretrained`.

    Attributes:
        messages: The conversation so far, which the caller may edit.
        truncated: Whether the last answer was cut off.
    """

    def __init__(
        self,
        run: Name | SavedModel,
        *,
        system: str | None = None,
        as_chat: bool | None = None,
        max_completion_length: int = 512,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int = 42,
        chat_template_kwargs: Mapping[str, object] | None = None,
        model_init_kwargs: LoadOptions | None = None,
    ) -> None:
        saved = run if isinstance(run, SavedModel) else SavedModel.find(run, model_init_kwargs)
        saved.require_language_model()
        self.name, self._tokenizer = saved.name, saved.load_tokenizer()
        self._as_chat = bool(self._tokenizer.chat_template) if as_chat is None else as_chat
        if self._as_chat and not self._tokenizer.chat_template:
            raise InputError(f"as_chat is refused: {saved.name} has no chat template.")
        if not self._as_chat and (system or chat_template_kwargs):
            raise InputError("system and chat_template_kwargs need a chat template, and this is plain text.")
        self.messages: Messages = [{"role": "system", "content": system}] if system else []
        self.truncated, self._seed, self._num_answers = False, seed, 0

        model = saved.load_for_inference()
        attach_image_reader(load_tokenizer(self._tokenizer, saved.name, model, saved.options), None, model, Opener())
        encoder = Encoder(self._tokenizer)
        self._attached: list[dict[str, object]] = []
        template_options = dict(chat_template_kwargs or {})
        self._preprocessor = PromptPreprocessor(encoder, vocab_size(model), context_limit(model), template_options)
        stops = loading.add_stop_tokens(model, self._tokenizer.eos_token_id, *encoder.stop_tokens(template_options))
        config = model.generation_config
        if temperature is None:
            samples = config.do_sample or top_p is not None or top_k is not None
            temperature = (config.temperature or 1.0) if samples else 0.0
        self._params = SamplingParams(
            max_new_tokens=max_completion_length,
            stop_tokens=frozenset(stops),
            temperature=temperature or 1.0,
            top_k=(config.top_k or 0) if top_k is None else top_k,
            top_p=(config.top_p or 1.0) if top_p is None else top_p,
            do_sample=temperature != 0,
            max_model_len=context_limit(model),
        )
        for name, *bounds in (("max_new_tokens", 1), ("temperature", 0), ("top_k", 0), ("top_p", 1e-6, 1)):
            options.within(self._params, name, *bounds)
        self._policy = setup.probe_policy(model, torch.float32)

    def attach(self, image: object) -> None:
        """Send an image with the next prompt: a path, bytes, a `data:` URL or a PIL image."""
        if not (reader := reader_of(self._tokenizer)) or not self._as_chat:
            raise InputError(f"An image needs a vision model and its chat template, and {self.name} is not used so.")
        reader.read(image)
        self._attached.append({"type": "image", "image": image})
        if not reader.in_use:
            reader.in_use = True
            self._policy = setup.add_vision(self._policy, self._tokenizer)

    def send(self, prompt: str, on_text: Callable[[str], object] = lambda _: None) -> str:
        """Return the answer, and add both to `messages`. `on_text` gets each piece of it as it is generated."""
        content = [*self._attached, {"type": "text", "text": prompt}] if self._attached else prompt
        messages: Messages = [*self.messages, {"role": "user", "content": content}]
        row: dict[str, object] = {"prompt": messages if self._as_chat else prompt}
        reader = reader_of(self._tokenizer)
        row, _pictures = reader.read_row(row) if reader else (row, ())  # the tokens only refer to them
        tokens = self._preprocessor.encode(row)
        sequence, shown = Sequence(tokens, key(self._seed, "chat", self._num_answers)), ""

        def stream() -> None:
            nonlocal shown
            text = self._decode(sequence)
            if not sequence.is_finished(self._params):
                text = text.rstrip(_INCOMPLETE_CHARACTER)
            if len(text) > len(shown):
                on_text(text[len(shown) :])
                shown = text

        with LocalGenerator(self._params, 1, stream).session(self._policy, [sequence]) as run_turn:
            run_turn([[sequence]], lambda _: False)
        answer = self._decode(sequence)
        self.truncated = not sequence.is_stopped(self._params)
        self._num_answers, self._attached = self._num_answers + 1, []
        if self._as_chat:
            self.messages = [*messages, {"role": "assistant", "content": answer}]
        return answer

    def reset(self) -> None:
        """Forget the conversation, but for the system prompt."""
        self._attached = []
        self.messages = [message for message in self.messages[:1] if message["role"] == "system"]

    def _decode(self, sequence: Sequence) -> str:
        tokens = sequence.tokens[:-1] if sequence.is_stopped(self._params) else sequence.tokens
        # Cleaning up would change text that has been shown.
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))
