"""All that a new training method needs. See docs/extending.md, and examples/new_method.py."""

from abreast.algorithms.interface import Algorithm, Context, Loss, MicroBatch, Result, Rollouts, Update
from abreast.configs.offline import PreferenceConfig
from abreast.configs.online import OnlineConfig
from abreast.configs.options import option
from abreast.data.prompts import Prompt
from abreast.data.sample import Row, Sample
from abreast.model.network import Outputs
from abreast.trainers.online import OnlineTrainer
from abreast.trainers.preference import PreferenceTrainer

__all__ = [
    "Algorithm",
    "Context",
    "Loss",
    "MicroBatch",
    "OnlineConfig",
    "OnlineTrainer",
    "Outputs",
    "PreferenceConfig",
    "PreferenceTrainer",
    "Prompt",
    "Result",
    "Rollouts",
    "Row",
    "Sample",
    "Update",
    "option",
]
