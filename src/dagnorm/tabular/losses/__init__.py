"""One `Task` for each kind of target. To add a loss, write its file and list it in `TASKS`."""

from typing import Any

from dagnorm.tabular.losses.base import Task
from dagnorm.tabular.losses.classes import ManyClasses, TwoClasses
from dagnorm.tabular.losses.numbers import NumberTask
from dagnorm.tabular.losses.quantile import Quantile
from dagnorm.tabular.losses.squared_error import SquaredError
from dagnorm.tabular.losses.tweedie import Gamma, Poisson, Tweedie

__all__ = [
    "REGRESSION_LOSSES",
    "ManyClasses",
    "NumberTask",
    "Quantile",
    "SquaredError",
    "Task",
    "TwoClasses",
]

TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (SquaredError, Poisson, Gamma, Tweedie, Quantile, TwoClasses, ManyClasses)
}
REGRESSION_LOSSES = {name: task for name, task in TASKS.items() if issubclass(task, NumberTask)}


def task_from_json(document: dict[str, Any]) -> Task:
    fields = dict(document)
    return TASKS[fields.pop("name")].from_json(fields)
