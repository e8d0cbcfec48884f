"""The command's own flags. Those that TRL has keep its names and defaults."""

import dataclasses
from dataclasses import dataclass
from typing import Any


def flag(default: Any, help: str, needs: str = "") -> Any:
    """A flag that `needs` another has no use unless that one is on."""
    return dataclasses.field(default=default, metadata={"help": help, "needs": needs})


@dataclass(frozen=True)
class Model:
    model_name_or_path: str | None = flag(None, "A model or an adapter: a folder, or a name on the hub.")
    model_revision: str | None = flag(None, "Its branch, tag or commit on the hub.")
    dtype: str | None = flag(None, "Load it as auto, bfloat16, float16 or float32. Trained weights are float32.")
    attn_implementation: str | None = flag(None, "The attention that it is loaded with.")

    use_peft: bool = flag(False, "Train a LoRA adapter in place of the whole model.")
    lora_r: int = flag(16, "The adapter's rank.", "use_peft")
    lora_alpha: int = flag(32, "Scales its output, as lora_alpha / lora_r.", "use_peft")
    lora_dropout: float = flag(0.05, "Dropout on its input.", "use_peft")
    lora_target_modules: list[str] | None = flag(None, "Modules to adapt: names, a pattern, or all-linear.", "use_peft")
    lora_target_parameters: list[str] | None = flag(None, "Parameters to adapt.", "use_peft")
    lora_modules_to_save: list[str] | None = flag(None, "Modules to train whole.", "use_peft")
    lora_task_type: str | None = flag(None, "SEQ_CLS for a reward model, and else CAUSAL_LM.", "use_peft")
    use_rslora: bool = flag(False, "Scale by the root of the rank.", "use_peft")
    use_dora: bool = flag(False, "Learn each weight's length apart from its direction.", "use_peft")

    load_in_8bit: bool = flag(False, "Quantise the frozen weights to 8 bits, with bitsandbytes.")
    load_in_4bit: bool = flag(False, "Or to 4 bits.")
    bnb_4bit_quant_type: str = flag("nf4", "nf4 or fp4.", "load_in_4bit")
    use_bnb_nested_quant: bool = flag(False, "Quantise the scales too.", "load_in_4bit")
    bnb_4bit_quant_storage: str | None = flag(None, "The type in which they are stored.", "load_in_4bit")


@dataclass(frozen=True)
class Data:
    dataset_name: str | None = flag(None, "A JSONL, JSON, CSV, TSV, Parquet or text file, a folder, or a hub name.")
    dataset_config: str | None = flag(None, "The subset, on the hub.", "dataset_name")
    dataset_train_split: str = flag("train", "The split to train on.", "dataset_name")
    dataset_test_split: str = flag("test", "The split to evaluate on.")
    dataset_streaming: bool = flag(False, "Read rows as they are needed. It takes max_steps.")
    dataset_encoding: str | None = flag(None, "The files' encoding, such as gbk. By default Unicode or Windows-1252.")
    datasets: list[dict[str, Any]] | None = flag(None, "A mixture, in place of dataset_name. See docs/command.md.")
    eval_dataset_name: str | None = flag(None, "Data to evaluate on, in place of a split.")
    test_split_size: float | None = flag(None, "Or hold this share, or this number, of the rows out.")
    columns: dict[str, str] | list[str] | None = flag(None, "Rename columns: prompt=question,completion=answer.")
    group_by: str | None = flag(None, "Where each line is one turn: the column that names its conversation.")
    speakers: dict[str, str] | list[str] | None = flag(
        None, "The roles of those who speak there: Kim=assistant,*=user."
    )
    as_chat: bool | None = flag(None, "Make plain prompts and answers into messages. By default only Alpaca's.")
    ignore_bias_buffers: bool = flag(False, "No effect: gradients are summed without the DDP wrapper.")


@dataclass(frozen=True)
class Rewards:
    reward: list[str] | None = flag(None, "Names in abreast.rewards, file.py:function or module.function.")
    reward_model_name_or_path: str | None = flag(None, "A reward model. It comes before the functions.")


@dataclass(frozen=True)
class Launch:
    processes: int | None = flag(None, "Processes on this machine. By default one for each GPU, or else one.")
    num_processes: int | None = flag(None, "Processes on all machines, as accelerate counts them.")
    accelerate_config: str | None = flag(None, "Launch through accelerate, with this config file.")
    env: dict[str, Any] | None = flag(None, "Environment variables to set first.")


@dataclass(frozen=True)
class Check:
    json: bool = flag(False, "Print JSON, for scripts.")
    rows: int = flag(3, "How many rows to show.")
    samples: int = flag(2, "How many prompts to complete and score, where the method has rewards.")
