"""Which of a trained head's outputs is which of a task's classes. A head keeps its ids."""

import re
from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from ...data.label_text import class_key, is_number
from ...errors import InputError
from ...types import Config

Order = list[int]  # for each output, the place of its class among the task's


def output_names(config: Config, source: str) -> list[str]:
    if sorted(config.id2label) != list(range(config.num_labels)):
        raise InputError(f"the id2label of {source} must count from 0, without gaps")
    return [str(config.id2label[number]) for number in range(config.num_labels)]


def are_unnamed(outputs: Sequence[str]) -> bool:
    return all(re.fullmatch(r"LABEL_\d+", name) for name in outputs)


def has_head_to_keep(config: Config) -> bool:
    """Whether its head classifies texts, if it has one. A tagger's weights have the same names."""
    kinds = "ForTokenClassification", "ForMultipleChoice"
    return not any(name.endswith(kinds) for name in config.architectures or ())


def is_multi_label(config: Config) -> bool:
    return config.problem_type == "multi_label_classification" and config.num_labels > 1


def unsupported_problem(config: Config) -> str | None:
    if is_multi_label(config):
        return "a multi-label classifier"
    if config.problem_type == "regression" and config.num_labels > 1:
        return f"a regression of {config.num_labels} values"
    return None


def ends_in_sigmoid(config: Config) -> bool:
    """Whether transformers' pipeline would put its output through a sigmoid."""
    return config.num_labels == 1 and config.problem_type != "regression"


def order_by_name(
    outputs: Sequence[str], classes: Sequence[str], are_numbered: bool
) -> Order | None:
    """The order, if names settle it, or the classes are numbers, or `are_numbered` as listed."""
    if list(outputs) == list(classes):
        return list(range(len(classes)))
    keys = [class_key(name) for name in classes]
    places = {key: place for place, key in enumerate(keys) if keys.count(key) == 1}
    places |= {name: place for place, name in enumerate(classes)}
    matches = [places.get(name, places.get(class_key(name))) for name in outputs]
    left = sorted({*range(len(classes))} - {*matches})
    if len(left) == matches.count(None) <= 1:
        return [left[0] if place is None else place for place in matches]
    if any(place not in (None, number) for number, place in enumerate(matches)):
        return None
    in_order = list(range(len(classes)))
    is_counted = all(map(is_number, classes)) and keys == list(map(str, in_order))
    return in_order if are_numbered or is_counted else None


def order_by_answers(answers: np.ndarray, labels: np.ndarray, count: int) -> tuple[Order, float]:
    """The order in which the head is right most often (a linear assignment), and how often."""
    table = np.zeros((count, count))
    np.add.at(table, (answers, labels), 1)
    outputs, order = linear_sum_assignment(table + np.eye(count) / (2 * count), maximize=True)
    return order.tolist(), float(table[outputs, order].sum() / len(labels))
