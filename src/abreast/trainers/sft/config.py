"""The settings of supervised fine-tuning."""

from dataclasses import dataclass
from typing import Any, ClassVar

from abreast.configs import options
from abreast.configs.base import Config
from abreast.configs.options import Use, option
from abreast.errors import InputError
from abreast.objectives.likelihood import LOSSES


@dataclass(repr=False)
class SFTConfig(Config):
    """`TrainingArguments`, with the fields of TRL's `SFTConfig`."""

    _VALID_DICT_FIELDS: ClassVar[list[str]] = [*Config._VALID_DICT_FIELDS, "dataset_kwargs"]

    learning_rate: float = option(2e-5, "The peak learning rate.")
    loss_type: str = option("nll", "'nll', or 'dft' to weigh each token by its probability.")

    dataset_text_field: str = option("text", "The column of plain text.")
    dataset_kwargs: dict[str, Any] | str | None = option(None, "skip_prepare_dataset takes ready tokens as they are.")
    shuffle_dataset: bool = option(False, "Also shuffle rows before packing, and shuffle streams.")
    chat_template_path: str | None = option(None, "A Jinja file, or a tokenizer to take the chat template from.")
    eos_token: str | None = option(None, "The token that ends a text. By default the tokenizer's.")
    pad_token: str | None = option(None, "The pad token of the saved tokenizer.")
    completion_only_loss: bool | None = option(None, "Learn only completions. By default on for rows that have one.")
    assistant_only_loss: bool = option(False, "Learn only the assistant's turns.")

    max_length: int | None = option(1024, "The most tokens in a row.")
    truncation_mode: str = option("keep_start", "'keep_start' or 'keep_end'.")
    packing: bool = option(False, "Fill each row with several examples, up to max_length.")
    packing_strategy: str = option(
        "bfd", "'bfd' truncates long examples, 'bfd_split' splits them, 'wrapped' joins all."
    )
    eval_packing: bool | None = option(None, "Pack for evaluation. By default as for training.", Use.FREE)

    padding_free: bool = option(False, "tokens are always laid flat, without padding", Use.UNNEEDED)
    dataset_num_proc: int | None = option(None, "each rank tokenises its own share of the rows", Use.UNNEEDED)
    activation_offloading: bool = option(False, "it is not built. Use activation_checkpointing", Use.REFUSED)

    def __post_init__(self) -> None:
        self.loss_type = "nll" if self.loss_type == "chunked_nll" else self.loss_type
        self.packing_strategy = "bfd_split" if self.packing_strategy == "bfd-requeue" else self.packing_strategy
        super().__post_init__()

    def validate(self) -> None:
        super().validate()
        options.one_of(self, "loss_type", *LOSSES)
        options.one_of(self, "truncation_mode", "keep_start", "keep_end")
        options.one_of(self, "packing_strategy", "bfd", "bfd_split", "wrapped")
        options.within(self, "max_length", 2, whole=True, optional=True)
        if (self.packing or self.eval_packing) and (self.max_length is None or self.takes_rows_as_they_are):
            raise InputError("packing needs max_length, and rows that it may prepare. Set one, or turn packing off.")
        if unknown := set(self.mapping("dataset_kwargs")) - {"skip_prepare_dataset"}:
            raise InputError(f"dataset_kwargs: {', '.join(sorted(unknown))} is refused. It takes skip_prepare_dataset.")

    @property
    def takes_rows_as_they_are(self) -> bool:
        return bool(self.mapping("dataset_kwargs").get("skip_prepare_dataset"))
