"""PPO, with the step interface of early TRL."""

import dataclasses
import itertools
import numbers
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from abreast.errors import InputError
from abreast.loop.checkpoints import output
from abreast.loop.engine import Engine
from abreast.loop.learner import Learner
from abreast.loop.optimizer import make_optimizer
from abreast.loop.schedule import ENDLESS
from abreast.metrics import Mean, Moments, report
from abreast.model import loading
from abreast.model.policy import Policy
from abreast.model.value_head import AutoModelForCausalLMWithValueHead, create_reference_model
from abreast.ranks import world
from abreast.ranks.collectives import gather_objects
from abreast.ranks.together import together
from abreast.trainers import setup
from abreast.trainers.online import judges
from abreast.trainers.online.trainer import OnlineTrainer
from abreast.trainers.ppo import brought
from abreast.trainers.ppo.config import PPOConfig
from abreast.trainers.ppo.experience import Scored
from abreast.trainers.ppo.loader import Loader
from abreast.trainers.ppo.method import PPO
from abreast.trainers.ppo.responder import Responder
from abreast.trainers.ppo.served import ServedResponses


class PPOTrainer(OnlineTrainer):
    """Call `generate` and `step` from a loop of your own; or pass `reward_funcs` and call `train`, as with GRPO.

    `args`, `processing_class` and `train_dataset` are other names for `config`, `tokenizer` and `dataset`.
    """

    _config, _kind = PPOConfig, PPO
    _server_is_current = False

    def __init__(
        self,
        config: PPOConfig | None = None,
        model: Any = None,
        ref_model: Any = None,
        tokenizer: Any = None,
        dataset: Any = None,
        optimizer: Any = None,
        data_collator: Callable[[list[Any]], Any] | None = None,
        num_shared_layers: int | None = None,
        lr_scheduler: Any = None,
        training_data_collator: None = None,
        *,
        reward_funcs: Any = None,
        reward_processing_classes: Any = None,
        eval_dataset: Any = None,
        callbacks: list[Any] | None = None,
        peft_config: Any = None,
        args: PPOConfig | None = None,
        processing_class: Any = None,
        train_dataset: Any = None,
    ) -> None:
        setup.refuse_arguments("rows are never padded", training_data_collator=training_data_collator)
        config = _either(config=config, args=args) or PPOConfig()
        tokenizer, self.dataset = (
            _either(tokenizer=tokenizer, processing_class=processing_class),
            _either(dataset=dataset, train_dataset=train_dataset),
        )
        self._peft_config = peft_config
        super().__init__(
            config.model_name if model is None else model, config, tokenizer, callbacks, (optimizer, lr_scheduler), None
        )
        self.config, self.tokenizer, self.current_device = self.args, self.processing_class, self.accelerator.device
        if num_shared_layers is not None:
            setup.refuse_arguments("num_shared_layers makes a reference of its own", ref_model=ref_model)
            ref_model = create_reference_model(self.model, num_shared_layers)
        self._given_reference = getattr(ref_model, "pretrained_model", ref_model)
        self._learner: Learner | None = None
        self.dataloader, self._served = None, ServedResponses()
        if reward_funcs is not None:
            setup.refuse_arguments("train() reads the rows itself", data_collator=data_collator)
            self._take_rewards(reward_funcs, reward_processing_classes)
            self._prepare(self.dataset, eval_dataset, None)
        else:
            setup.refuse_arguments(
                "it needs reward_funcs", eval_dataset=eval_dataset, reward_processing_classes=reward_processing_classes
            )
            self._take_rewards(judges.NONE, None)
            self._prepare(None, None, None)
            self._home.rest(everywhere=True)
            self._update_server()
            if self.dataset is not None:
                self.dataloader = Loader(
                    self.dataset, self.args.sizes().step, data_collator, self.args, self.current_device
                )
        self.kl_ctl = _Coefficient(self._carried, self.args.init_kl_coef)
        self.optimizer = self.optimizer or make_optimizer(self._network, self.args, None)
        options = self.args.mapping("tracker_kwargs").get("wandb")
        if options and "wandb" in self.args.report_to and not world.rank():
            import wandb

            wandb.init(**{"project": self.args.tracker_project_name, **options})

    def generate(
        self,
        query_tensor: Any,
        length_sampler: Callable[[], int] | None = None,
        batch_size: int | None = None,
        return_prompt: bool = True,
        generate_ref_response: bool = False,
        **generation_kwargs: Any,
    ) -> Any:
        """Continue one query, giving a tensor of one row; or a list of queries, giving a list. No rank waits."""
        single = getattr(query_tensor, "ndim", None) == 1 or (
            len(query_tensor) > 0 and isinstance(query_tensor[0], int)
        )
        queries = [query_tensor] if single else query_tensor
        lengths = [length_sampler() if length_sampler else None for _ in queries]
        assert self._reference
        results = []
        rows = batch_size or self.args.max_rows_in_flight
        own = self._home.alone(self._engine().policy)
        serving = self._serving if self._server_is_current else None
        # A response of the built-in sampler must not get a server's importance weights.
        noting = {"note": self._served.note} if serving or not self.args.on_server else {}
        responders = [Responder(own, self._sampling, rows, return_prompt, serving, **noting)]
        if generate_ref_response:
            responders.append(Responder(self._home.alone(self._reference.policy), self._sampling, rows, return_prompt))
        for responder in responders:
            texts = responder.respond(queries, lengths, **generation_kwargs)
            results.append(texts[0][None] if single else texts)
        return tuple(results) if generate_ref_response else results[0]

    def step(
        self, queries: Any, responses: Any, scores: Any = None, response_masks: Any = None, *, rewards: Any = None
    ) -> dict[str, Any]:
        """Train on all ranks' samples, of which a rank may have any number. Every rank gets the same statistics."""
        given = {"queries": queries, "responses": responses, "rewards": _either(scores=scores, rewards=rewards)}
        given |= {} if response_masks is None else {"response_masks": response_masks}
        limits = loading.vocabulary(self._network), loading.context_limit(self._network)

        def read() -> list[Scored]:
            return self._served.attach(brought.read_samples(given, *limits))

        samples = list(itertools.chain(*together("PPO step", read)))
        if not samples:
            raise InputError("step got no sample on any rank.")
        with setup.deterministic_kernels(self.args.full_determinism):
            statistics, latest, *_ = self._stepper().step(samples, 0)
        self._home.rest(everywhere=True)
        self._callbacks.fire("on_step_end")
        self._update_server()
        figures = {**report(statistics), **{f"ppo/{name}": value for name, value in latest.items()}}
        figures["time/ppo/total"] = figures.pop("step_time")
        figures.pop("loss", None)
        # Times are the only figures that differ between ranks.
        times = gather_objects(
            {name: value for name, value in figures.items() if "time/" in name}, label="share the times"
        )
        return {**figures, **times[0], **brought.arrays(self._carried.pop("last"))}

    def log_stats(
        self,
        stats: Mapping[str, Any],
        batch: Mapping[str, Any],
        rewards: Any,
        columns_to_log: Iterable[str] = ("query", "response"),
    ) -> None:
        """Log a step's single figures, and all ranks' rewards. Every rank must call it."""
        columns = [name for name in columns_to_log if name in batch and "wandb" in self.args.report_to]
        mine = [[*(str(batch[name][n]) for name in columns), float(reward)] for n, reward in enumerate(rewards)]
        rows = list(itertools.chain(*gather_objects(mine, label="log_stats")))
        scores = torch.tensor([row[-1] for row in rows], dtype=torch.float64)
        earned = report({"env/reward_mean": Mean.of(scores).on_host(), "env/reward_std": Moments.of(scores).on_host()})
        self.log({**earned, **{name: value for name, value in stats.items() if isinstance(value, numbers.Real)}})
        if columns and not world.rank():
            wandb = sys.modules["wandb"]
            wandb.log({"game_log": wandb.Table(columns=[*columns, "reward"], data=rows)})

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Save the model, its value head and the tokenizer. Rank 0 writes, and no rank waits for another."""
        self.save_model(save_directory)

    _save_pretrained = save_pretrained

    def _load_model(self, model: Any, options: dict[str, Any]) -> Any:
        if isinstance(model, AutoModelForCausalLMWithValueHead):
            setup.refuse_arguments(
                "pass it to from_pretrained, which adds the value head after it", peft_config=self._peft_config
            )
            loading.load_model(model, options)
            return model
        return AutoModelForCausalLMWithValueHead.from_pretrained(model, peft_config=self._peft_config, **options)

    @property
    def _network(self) -> Any:
        return self.model.pretrained_model

    def _serve(self, model: Any, dtype: torch.dtype) -> Policy:
        return dataclasses.replace(super()._serve(model, dtype), valued=hasattr(model, "v_head"))

    def _facts(self) -> dict[str, Any]:
        return {**super()._facts(), "the updates in a PPO epoch": self.args.updates_per_epoch}

    def _feed(self, name: str, data: Any) -> Any:
        if not self.reward_func_names:
            raise InputError("train() and evaluate() need reward_funcs. Pass them, or call step() from your own loop.")
        return super()._feed(name, data)

    def _begin(self, wanted: Any) -> Any:
        self._drop_unfinished_step()
        self._server_is_current = False  # train() sends weights only when it needs samples itself
        return super()._begin(wanted)

    def _update_server(self) -> None:
        """For a loop of the script's own, whose `generate` may wait for no other rank."""
        if self.args.on_server:
            engine = self._engine()
            self._connect(engine.policy).update(engine, self.state.global_step)
            self._server_is_current = True

    def _drop_unfinished_step(self) -> None:
        """After a step that raised, the next must not take up its samples."""
        self._carried.pop("round", None)

    def _stepper(self) -> Learner:
        self._drop_unfinished_step()
        if self._learner is None:
            if (
                self.lr_scheduler is None
                and self.args.max_steps <= 0
                and not self.args.lr_scheduler_type.startswith("constant")
            ):
                raise InputError("lr_scheduler_type needs max_steps, since your own loop decides when to end. Set it.")
            engine: Engine[Policy] = self._engine()
            updater = self._updater(self.args.max_steps if self.args.max_steps > 0 else ENDLESS)
            method = self._method(engine, self.args.sizes())
            self.state.max_steps = ENDLESS
            self._display.shows_bar = False
            # Nothing says when a script's own loop has ended, so it has the lock only while it takes the folder's log.
            with output.locked(Path(self.args.output_dir)):
                self._callbacks.fire("on_train_begin")
            self._learner = Learner(self.args, method, engine, updater, self._callbacks)
        return self._learner


@dataclasses.dataclass
class _Coefficient:
    """`kl_ctl`. Its `value` is the weight of the KL penalty, which a script may read and set."""

    carried: dict[str, Any]
    first: float

    @property
    def value(self) -> float:
        return self.carried.get("kl_coef", self.first)

    @value.setter
    def value(self, value: float) -> None:
        self.carried["kl_coef"] = float(value)


def _either(**names: Any) -> Any:
    given = [value for value in names.values() if value is not None]
    if len(given) > 1:
        raise InputError(f"{' and '.join(names)} name one argument. Give only one of them.")
    return given[0] if given else None
