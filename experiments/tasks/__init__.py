"""Multiple-choice and completion tasks: reading them, and scoring a model on them. See docs/tasks.md."""

from experiments.tasks.items import Item
from experiments.tasks.lengths import TooLong, too_long
from experiments.tasks.scoring import TaskScore, score_task
from experiments.tasks.table import TaskFile
from experiments.tasks.task import PinnedTask, Task, read_task

__all__ = ["Item", "PinnedTask", "Task", "TaskFile", "TaskScore", "TooLong", "read_task", "score_task", "too_long"]
