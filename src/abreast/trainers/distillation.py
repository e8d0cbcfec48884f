"""`DistillationTrainer`: loading the teachers, and checking that they speak the student's vocabulary."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, Generic

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback
from transformers.utils.quantization_config import QuantizationConfigMixin

from abreast.algorithms.distillation import Distillation
from abreast.collector import Collector
from abreast.configs import options
from abreast.configs.distillation import DistillationConfig
from abreast.data.sft import SFTPreprocessor
from abreast.data.source import Record
from abreast.data.teachers import TeacherIds
from abreast.data.tokenizer import Encoder
from abreast.errors import InputError
from abreast.loader import Encoded, Item, Preprocessor
from abreast.log import logger
from abreast.model import loading
from abreast.model.introspection import context_limit, vocab_size
from abreast.model.network import Policy
from abreast.model.restoring import fingerprint
from abreast.model.student import TEACHER, Student
from abreast.model.tokenizer import load_tokenizer
from abreast.model.whole_logits import has_virtual_tokens
from abreast.parallel.replicated import ReplicatedEngine
from abreast.parallel.tensors import full_tensor
from abreast.ranks.sync import require_same
from abreast.rollout.tool_registry import EnvironmentFactory
from abreast.rollout.user_calls import UserFunction
from abreast.trainers import setup
from abreast.trainers.attributes import Fixed, settings
from abreast.trainers.base import Dataset, EvalDataset, Optimizers
from abreast.trainers.setup import ModelOrName
from abreast.trainers.tools import ToolTrainer

if TYPE_CHECKING:
    from peft import PeftConfig


@settings(fixed="beta temperature top_p top_k min_p repetition_penalty max_completion_length")
class DistillationTrainer(ToolTrainer):
    """Samples completions from a student, and moves its distribution at each token towards a teacher's.

    The arguments are those of TRL's `DistillationTrainer`. A data set may also be a list of dicts.
    """

    config_class = DistillationConfig
    args: DistillationConfig
    _calls_compute_loss = False

    teacher_models = Fixed(
        lambda self: {name: teacher.model for name, teacher in self._teachers.items()}, "Pass them to the constructor."
    )

    def __init__(
        self,
        model: ModelOrName,
        teacher_model: ModelOrName | Mapping[str, ModelOrName] | None = None,
        args: DistillationConfig | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: EvalDataset | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: Optimizers = (None, None),
        quantization_config: QuantizationConfigMixin | None = None,
        peft_config: "PeftConfig | None" = None,
        tools: list[UserFunction] | None = None,
        environment_factory: EnvironmentFactory | Mapping[str, EnvironmentFactory] | None = None,
    ) -> None:
        self._teacher_model = teacher_model
        self._tool_functions, self._environment_factory = tools, environment_factory
        super().__init__(
            model,
            None,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            None,
            callbacks,
            optimizers,
            quantization_config,
            peft_config,
        )

    def create_algorithm(self) -> Distillation:
        return Distillation(self._teacher_ids)

    @property
    def _needs_rewards(self) -> bool:
        return False

    def _configure(self) -> None:
        args = self.args
        if args.use_dataset_completions:
            given = {"tools": self._tool_functions, "environment_factory": self._environment_factory}
            setup.refuse_arguments("use_dataset_completions=True samples nothing", **given)
        teachers = args.teacher_model_name_or_path if self._teacher_model is None else self._teacher_model
        if teachers is None or teachers == {}:
            raise InputError("The teacher is missing. Pass teacher_model, or set teacher_model_name_or_path.")
        if self._teacher_model is not None and args.teacher_model_name_or_path not in (None, teachers):
            logger.info("teacher_model_name_or_path has no effect: teacher_model takes its place.")
        self._teacher_sources: dict[str | None, ModelOrName] = (
            {name: teachers[name] for name in teachers} if isinstance(teachers, Mapping) else {None: teachers}
        )
        self._teacher_ids = TeacherIds(tuple(name for name in self._teacher_sources if name is not None))
        names = self._teacher_ids.names
        require_same("compare the teachers", {"teacher_model": names}, "Give every rank the same ones, in one order.")
        if names and (unknown := [name for name in args.mapping("teacher_model_init_kwargs") if name not in names]):
            raise InputError(f"teacher_model_init_kwargs has {unknown[0]!r}, which is none of the teachers {names}.")
        super()._configure()

    def _create_preprocessor(self, *, evaluation: bool) -> Any:
        if not self.args.use_dataset_completions:
            return _Taught(super()._create_preprocessor(evaluation=evaluation), self._teacher_ids)
        model = self._trained_model
        max_length = min(filter(None, (self.args.max_length, context_limit(model))), default=None)
        return _Taught(
            SFTPreprocessor(Encoder(self.processing_class), vocab_size(model), max_length), self._teacher_ids
        )

    def _create_collector(self) -> Collector | None:  # type: ignore[override]
        return None if self.args.use_dataset_completions else super()._create_collector()

    def _prepare_policy(self) -> None:
        if has_virtual_tokens(self._trained_model):
            raise InputError("Distillation is refused with an adapter that adds or watches tokens. Use LoRA.")
        teachers = list(self._teachers.values())
        super()._prepare_policy()
        assert isinstance(self._engine.policy, Policy)
        self._engine.policy = Student.of(self._engine.policy, teachers, self.args.beta)

    def _identity(self) -> dict[str, object]:
        def weights(model: PreTrainedModel) -> object:
            return fingerprint(model, ((name, full_tensor(weight)) for name, weight in model.named_parameters()))

        return {**super()._identity(), **{_label(name): weights(one.model) for name, one in self._teachers.items()}}

    @cached_property
    def _teachers(self) -> dict[str | None, Policy]:
        return {name: self._load_teacher(name, source) for name, source in self._teacher_sources.items()}

    def _load_teacher(self, name: str | None, source: ModelOrName) -> Policy:
        args, engine = self.args, self._engine
        given = args.mapping("teacher_model_init_kwargs")
        given = given if name is None else given.get(name, {})
        if not isinstance(source, str | os.PathLike):
            if given or options.non_default(args, "teacher_model_revision"):
                raise InputError(
                    f"teacher_model_init_kwargs and teacher_model_revision apply while a model is loaded, and "
                    f"{_label(name)} is loaded already. Pass its name, or remove them."
                )
            if not set(map(id, source.parameters())).isdisjoint(map(id, self._trained_model.parameters())):
                raise InputError(f"The student shares weights with {_label(name)}. Pass a copy, or its name.")
        revision = {"revision": args.teacher_model_revision} if args.teacher_model_revision else {}
        load_options = {"trust_remote_code": args.trust_remote_code, **revision, **given}
        if "quantization_config" in given or getattr(source, "is_quantized", False):
            engine = ReplicatedEngine(args)  # quantised weights cannot be sharded
        dtype = setup.default_dtype(source, load_options, args, frozen=True)
        model = loading.load_model(source, load_options | dtype | engine.load_options(source)).requires_grad_(False)
        self._require_same_vocabulary(_label(name), source, model, load_options)
        if has_virtual_tokens(model):
            raise InputError(f"The adapter of {_label(name)} is refused: it adds or watches tokens. Use LoRA.")
        loading.keep_4bit_layers_differentiable(model)
        teacher = engine.probe(model, setup.probe_policy)
        engine.prepare_frozen(teacher)
        return teacher

    def _require_same_vocabulary(
        self, label: str, source: ModelOrName, teacher: PreTrainedModel, load_options: dict[str, object]
    ) -> None:
        remedy = "Distillation compares the two models token by token. Choose a teacher with the student's tokenizer."
        try:
            tokenizer = load_tokenizer(None, source, teacher, load_options)
        except InputError:
            logger.warning(f"No tokenizer is saved with {label}, so only the size of its vocabulary is checked.")
        else:
            ours, theirs = (
                {index: token for token, index in one.get_vocab().items()} for one in (self.processing_class, tokenizer)
            )
            if differing := [index for index in chain(ours, theirs) if ours.get(index) != theirs.get(index)]:
                index = min(differing)
                found = (repr(tokens[index]) if index in tokens else "missing" for tokens in (ours, theirs))
                raise InputError(
                    f"Token {index} is {next(found)} for the student, and {next(found)} for {label}. {remedy}"
                )
        if (size := vocab_size(self._trained_model)) != vocab_size(teacher):
            raise InputError(
                f"The student has logits for {size:,} tokens, and {label} for {vocab_size(teacher):,}, so only one has "
                f"token {min(size, vocab_size(teacher))}. If the rest is padding, call resize_token_embeddings on one."
            )


@dataclass(frozen=True)
class _Taught(Generic[Encoded, Item]):
    """A preprocessor that also checks each row's `teacher_id`, and attaches the teacher to samples."""

    inner: Preprocessor[Encoded, Item]
    teacher_ids: TeacherIds
    regroups = False

    @property
    def max_length(self) -> int | None:
        return getattr(self.inner, "max_length", None)

    def encode(self, row: dict[str, Any]) -> Any:
        teacher, encoded = self.teacher_ids.index(row), self.inner.encode(row)
        if not isinstance(self.inner, SFTPreprocessor):
            return encoded
        return tuple(one.with_values(**{TEACHER: np.full(len(one.targets), teacher, np.int32)}) for one in encoded)

    def finish(self, records: list[Record], encoded: list[Encoded], name: str) -> list[Item]:
        return self.inner.finish(records, encoded, name)


def _label(name: str | None) -> str:
    return "the teacher" if name is None else f"the teacher {name!r}"
