"""Using a trained model: talk to it, evaluate it, export it. See docs/after-training.md.

Each takes a `run`: a model, an adapter, a checkpoint or a run's `output_dir`, or a name on the hub.
"""

from abreast.trained.chat import Chat
from abreast.trained.evaluation import evaluate
from abreast.trained.exporting import Export, export
from abreast.trained.results import Estimate, Evaluation, Score
from abreast.trained.tasks import evaluate_tasks

__all__ = ["Chat", "Estimate", "Evaluation", "Export", "Score", "evaluate", "evaluate_tasks", "export"]
