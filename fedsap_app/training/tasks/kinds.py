"""Finding the learning task from a setting, or from the form of its targets."""

from torch import Tensor

from fedsap_app.config.keys import TaskName
from fedsap_app.training.tasks.multi_label import MultiLabel
from fedsap_app.training.tasks.single_label import SingleLabel
from fedsap_app.training.tasks.task import LearningTask

TASKS: dict[TaskName, LearningTask] = {"single-label": SingleLabel(), "multi-label": MultiLabel()}


def task_of(targets: Tensor) -> LearningTask:
    return TASKS["multi-label" if targets.ndim == 2 else "single-label"]
