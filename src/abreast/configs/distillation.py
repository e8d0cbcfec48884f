"""The settings of distillation."""

from dataclasses import dataclass
from typing import Any

from abreast.configs import options
from abreast.configs.grpo import ToolConfig
from abreast.configs.options import Use, option
from abreast.errors import InputError

_SAMPLING_FIELDS = """
    num_generations num_generations_eval max_rows_in_flight max_completion_length top_p top_k min_p repetition_penalty
    generation_kwargs mask_truncated_completions log_completions use_vllm chat_template_kwargs
"""


@dataclass(repr=False)
class DistillationConfig(ToolConfig):
    """`TrainingArguments`, with the fields of TRL's `DistillationConfig`."""

    _VALID_DICT_FIELDS = [  # noqa: RUF012
        *ToolConfig._VALID_DICT_FIELDS,
        "teacher_model_name_or_path",
        "teacher_model_init_kwargs",
    ]

    beta: float = option(1.0, "0 is the forward KL, 1 the reverse KL, and anything between a JSD.")
    teacher_model_name_or_path: dict[str, str] | str | None = option(
        None, "The teacher, or several by their teacher_id, unless the trainer is given teacher_model.", Use.FREE
    )
    teacher_model_revision: str | None = option(None, "The teacher's branch, tag or commit.", Use.FREE)
    teacher_model_init_kwargs: dict[str, Any] | str | None = option(
        None, "Passed to the teacher's from_pretrained. For several, a dict of those by teacher_id.", Use.FREE
    )
    use_dataset_completions: bool = option(False, "Learn on the data set's own completions, and sample nothing.")
    max_length: int | None = option(1024, "With use_dataset_completions, the most tokens in a row.")
    num_generations: int = option(1, "Completions for each prompt.")
    temperature: float = option(1.0, "Divides the logits of sampler, student and teacher alike.")
    disable_dropout: bool = option(False, "Turn the student's dropout off.")
    reward_weights: list[float] | None = option(None, "distillation learns from no reward", Use.REFUSED)

    @property
    def needs_reference(self) -> bool:
        return False

    def validate(self) -> None:
        super().validate()
        options.within(self, "beta", 0, 1)
        options.within(self, "max_length", 2, whole=True, optional=True)
        if self.use_dataset_completions and (names := options.non_default(self, *_SAMPLING_FIELDS.split())):
            raise InputError(f"{names[0]} is refused with use_dataset_completions=True, which samples nothing.")

    def unneeded(self) -> dict[str, str]:
        unused = [] if self.use_dataset_completions else options.non_default(self, "max_length")
        return super().unneeded() | dict.fromkeys(unused, "max_completion_length bounds what is sampled")
