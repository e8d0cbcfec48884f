"""The settings of the methods that learn from a fixed data set: SFT, DPO, KTO and reward models."""

from dataclasses import dataclass
from typing import Any

from abreast.configs import options
from abreast.configs.base import Config, ReferenceConfig
from abreast.configs.options import Use, option
from abreast.errors import InputError
from abreast.objectives.likelihood import SFT_LOSSES
from abreast.objectives.preference import DPO_LOSSES, F_DIVERGENCES

_BATCH_LOSSES = ("aot", "aot_unpaired", "sft")  # these are losses of the batch, not of each pair
_SMOOTHED_LOSSES = {"robust", "exo_pair", "aot", "aot_unpaired", "udpo"}
_REFERENCE_FIELDS = (
    "precompute_ref_log_probs",
    "precompute_ref_batch_size",
    "ref_model_mixup_alpha",
    "ref_model_sync_steps",
)


@dataclass(repr=False)
class SFTConfig(Config):
    """`TrainingArguments`, with the fields of TRL's `SFTConfig`."""

    _VALID_DICT_FIELDS = [*Config._VALID_DICT_FIELDS, "dataset_kwargs"]  # noqa: RUF012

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

    padding_free: bool = option(False, "tokens are always packed, without padding", Use.UNNEEDED)
    dataset_num_proc: int | None = option(None, "each rank tokenises its own share of the rows", Use.UNNEEDED)

    def __post_init__(self) -> None:
        self.loss_type = "nll" if self.loss_type == "chunked_nll" else self.loss_type
        self.packing_strategy = "bfd_split" if self.packing_strategy == "bfd-requeue" else self.packing_strategy
        super().__post_init__()

    def validate(self) -> None:
        super().validate()
        options.one_of(self, "loss_type", *SFT_LOSSES)
        options.one_of(self, "truncation_mode", "keep_start", "keep_end")
        options.one_of(self, "packing_strategy", "bfd", "bfd_split", "wrapped")
        options.within(self, "max_length", 2, whole=True, optional=True)
        if (self.packing or self.eval_packing) and (self.max_length is None or self.skips_preparation):
            raise InputError("packing needs max_length, and rows that it may prepare. Set one, or turn packing off.")
        if unknown := set(self.mapping("dataset_kwargs")) - {"skip_prepare_dataset"}:
            raise InputError(f"dataset_kwargs: {', '.join(sorted(unknown))} is refused. It takes skip_prepare_dataset.")

    @property
    def skips_preparation(self) -> bool:
        return bool(self.mapping("dataset_kwargs").get("skip_prepare_dataset"))


@dataclass(repr=False)
class PreferenceConfig(ReferenceConfig):
    """The base of a config for `PreferenceTrainer`. A method without a reference sets `needs_reference = False`."""

    beta: float = option(0.1, "How closely the policy is held to the reference.")
    max_length: int | None = option(1024, "The most tokens in a prompt and its answer.")
    chat_template_path: str | None = option(None, "A Jinja file, or a tokenizer to take the chat template from.")
    precompute_ref_log_probs: bool = option(False, "Score the data with the reference first, and then let it go.")
    precompute_ref_batch_size: int | None = option(None, "Rows in a micro-batch of that pass.", Use.FREE)
    dataset_num_proc: int | None = option(None, "each rank tokenises its own share of the rows", Use.UNNEEDED)

    def validate(self) -> None:
        options.within(self, "beta", 1e-12)
        super().validate()
        options.within(self, "max_length", 2, whole=True, optional=True)
        options.within(self, "precompute_ref_batch_size", 1, whole=True)
        if not self.needs_reference and (names := options.non_default(self, *_REFERENCE_FIELDS)):
            raise InputError(f"{names[0]} is refused: this method has no reference.")
        if self.precompute_ref_log_probs and self.sync_ref_model:
            raise InputError("precompute_ref_log_probs and sync_ref_model exclude each other. Turn one of them off.")


@dataclass(repr=False)
class DPOConfig(PreferenceConfig):
    """`TrainingArguments`, with the fields of TRL's `DPOConfig`."""

    loss_type: list[str] = option(["sigmoid"], f"Any of {', '.join([*DPO_LOSSES, *_BATCH_LOSSES])}.")
    loss_weights: list[float] | None = option(None, "A weight for each loss. By default all are 1.")
    label_smoothing: float = option(
        0.0, f"The share of labels taken to be wrong, by {', '.join(sorted(_SMOOTHED_LOSSES))}."
    )
    ld_alpha: float | None = option(None, "Weight of the tokens by which one answer is longer than the other.")
    f_divergence_type: str = option("reverse_kl", "Or 'forward_kl', 'js_divergence' or 'alpha_divergence'.")
    f_alpha_divergence_coef: float = option(0.5, "The alpha of that divergence.")
    use_weighting: bool = option(False, "Weigh each pair by how likely the policy is to write it (WPO).")
    discopop_tau: float = option(0.05, "The temperature of discopop's blend.")
    truncation_mode: str = option("keep_start", "'keep_start' or 'keep_end'.")
    pad_token: str | None = option(None, "The pad token of the saved tokenizer.")
    padding_free: bool = option(False, "tokens are always packed, without padding", Use.UNNEEDED)

    def __post_init__(self) -> None:
        self.loss_type = [self.loss_type] if isinstance(self.loss_type, str) else self.loss_type
        super().__post_init__()

    def validate(self) -> None:
        super().validate()
        kinds = set(self.loss_type)
        if not kinds or not kinds <= {*DPO_LOSSES, *_BATCH_LOSSES}:
            known = ", ".join([*DPO_LOSSES, *_BATCH_LOSSES])
            raise InputError(f"loss_type={self.loss_type!r} is refused. Use any of {known}.")
        if self.loss_weights is not None and len(self.loss_weights) != len(self.loss_type):
            raise InputError(f"loss_weights has {len(self.loss_weights)} entries for {len(self.loss_type)} losses.")
        options.one_of(self, "f_divergence_type", *F_DIVERGENCES)
        options.one_of(self, "truncation_mode", "keep_start", "keep_end")
        options.within(self, "label_smoothing", 1e-12 if "exo_pair" in kinds else 0, 0.499)
        if self.label_smoothing and not kinds & _SMOOTHED_LOSSES:
            raise InputError(
                f"label_smoothing is refused: only {', '.join(sorted(_SMOOTHED_LOSSES))} use it. Choose one."
            )
        if self.use_weighting and kinds & set(_BATCH_LOSSES):
            raise InputError(f"use_weighting is refused with {', '.join(_BATCH_LOSSES)}, which have no loss per pair.")


@dataclass(repr=False)
class KTOConfig(PreferenceConfig):
    """`TrainingArguments`, with the fields of TRL's `KTOConfig`."""

    loss_type: str = option("kto", "'kto', or 'apo_zero_unpaired', which needs no estimate of the KL.")
    desirable_weight: float = option(1.0, "Weight of the examples labelled true.")
    undesirable_weight: float = option(1.0, "Weight of those labelled false.")
    train_sampling_strategy: str = option("sequential", "'sequential' shuffles once, and 'random' in each epoch.")

    def validate(self) -> None:
        super().validate()
        options.one_of(self, "loss_type", "kto", "apo_zero_unpaired")


@dataclass(repr=False)
class RewardConfig(Config):
    """`TrainingArguments`, with the fields of TRL's `RewardConfig`."""

    learning_rate: float = option(1e-4, "The peak learning rate.")
    center_rewards_coefficient: float | None = option(None, "Weight of a pull of each pair's mean reward towards 0.")
    disable_dropout: bool = option(True, "Turn dropout off, so that a pair's rewards can be compared.")
    max_length: int | None = option(1024, "Pairs with a longer text are left out.")
    chat_template_path: str | None = option(None, "A Jinja file, or a tokenizer to take the chat template from.")
    eos_token: str | None = option(None, "The token that ends a text. By default the tokenizer's.")
    pad_token: str | None = option(None, "The pad token of the saved model and tokenizer.")
    router_aux_loss_coef: float | None = option(0.0, "a reward model has no balancing loss", Use.REFUSED)
    dataset_num_proc: int | None = option(None, "each rank tokenises its own share of the rows", Use.UNNEEDED)

    def validate(self) -> None:
        super().validate()
        options.within(self, "max_length", 1, whole=True, optional=True)
        options.within(self, "center_rewards_coefficient", 0)
