"""Loads a classifier for a task, whose classes a trained head may name and order otherwise."""

from collections.abc import Sequence

import numpy as np

from ...errors import InputError, notify
from ...evaluation.evaluator import Metrics
from ...models.heads.classification import SupernetForSequenceClassification
from ...models.loading import stored_config
from ...models.supernet import Supernet
from ...types import Config, Record, Tokenizer
from . import class_ids
from .class_ids import Order
from .task import Loaded
from .text_rows import TextRowsTask, class_keys, named, reorder_outputs


class ClassifierTask(TextRowsTask):
    """`classes` are in the task's order. A trained head keeps its own, and its names."""

    model_class = SupernetForSequenceClassification
    has_numbered_classes = True
    _order: Order | None = None
    _model_config: Config

    @property
    def classes(self) -> Sequence[str]:
        """Empty in a regression."""
        raise NotImplementedError

    @property
    def has_value(self) -> bool:
        return not self.classes

    @property
    def metrics(self) -> Metrics:
        raise NotImplementedError

    def model_options(self) -> Record:
        return named(self.classes) | {
            "problem_type": "single_label_classification" if self.classes else "regression"
        }

    def load_start(
        self, name: str | None, pretrained: bool, tokenizer_name: str | None
    ) -> Loaded[Tokenizer]:
        loaded = super().load_start(name, pretrained, tokenizer_name)
        model, source = loaded.model, str(name)
        if not pretrained or not (stored := stored_config(source)):
            return loaded
        if not class_ids.has_head_to_keep(stored):
            return self._with_new_head(loaded, source, tokenizer_name)
        if any("SequenceClassification" in kind for kind in stored.architectures or ()):
            self._check_head_may_change(stored, source)
        if self.classes and class_keys(model)[0] not in loaded.new_weights:
            outputs = class_ids.output_names(stored, source)
            order = self._order_of(outputs, model, loaded.tokenizer, source)
            names = [self.classes[place] for place in order]
            is_respelt = list(map(str.casefold, names)) == list(map(str.casefold, outputs))
            model.config.update(named(outputs if is_respelt else names))
            self._use(order, model.config)
        return loaded

    def load_trained(self, name: str, tokenizer_name: str | None) -> Loaded[Tokenizer]:
        loaded = self._load_classifier(name, tokenizer_name)
        outputs = class_ids.output_names(config := loaded.model.config, name)
        self.adopt(outputs if len(outputs) > 1 else [])
        self._check_outputs(outputs, name)
        order = class_ids.order_by_name(outputs, self.classes, True) if self.classes else []
        if order is None:
            raise InputError(
                f"the classes of {name}, {outputs[:20]}, do not match {list(self.classes)[:20]}"
            )
        if self.classes and class_ids.are_unnamed(outputs) and outputs != list(self.classes):
            notify(f"{name} names no classes, so they are {', '.join(self.classes)}, in order")
            config.update(named(self.classes))
        self._use(order, config)
        return loaded

    def load_teacher(self, name: str, tokenizer: Tokenizer) -> Supernet:
        """Its outputs are put in the student's order."""
        teacher, own, _ = self._load_classifier(name, None)
        self._check_same_tokens(own, tokenizer, name)
        self._check_outputs(outputs := class_ids.output_names(teacher.config, name), name)
        if self.classes:
            order = self._order_of(outputs, teacher, tokenizer, name)
            rows = [order.index(place) for place in self._order or range(len(order))]
            reorder_outputs(teacher, rows)
        return teacher

    def adopt(self, outputs: Sequence[str]) -> None:
        """Takes from a trained model the classes that would otherwise come from training data."""

    def _load_classifier(self, name: str, tokenizer_name: str | None) -> Loaded[Tokenizer]:
        loaded = super().load_trained(name, tokenizer_name)
        if not class_ids.has_head_to_keep(config := loaded.model.config):
            raise InputError(
                f"{name} is a {' and '.join(config.architectures or ())}, not a classifier of texts"
            )
        if problem := class_ids.unsupported_problem(config):
            way_on = "; its task is multilabel" * class_ids.is_multi_label(config)
            raise InputError(f"{name} is {problem}, which {self.name} does not take{way_on}")
        if config.problem_type == "multi_label_classification":  # a reranker's one output
            config.problem_type = None
        return loaded

    def _check_outputs(self, outputs: Sequence[str], name: str) -> None:
        if len(outputs) != (needed := len(self.classes) or 1):
            raise InputError(f"{name} has {len(outputs)} outputs, but {self.name} needs {needed}")

    def _check_head_may_change(self, stored: Config, name: str) -> None:
        """A named task, or `--problem_type`, says that the head is meant to change."""
        kind = class_ids.unsupported_problem(stored)
        if class_ids.ends_in_sigmoid(stored):
            kind = "a model with one output under a sigmoid"
        if kind is None:
            return
        becomes = "a single-label classifier" if self.classes else "a regression"
        is_meant = self.name != "text" or self.options.problem_type != "auto"
        if not is_meant and (self.classes or stored.num_labels > 1):
            raise InputError(
                f"{name} is {kind}, which {self.name} does not train. To make it {becomes}, pass "
                f"--problem_type {'classification' if self.classes else 'regression'}"
                + "; with regression instead, it keeps its head"
                * (stored.num_labels == 1)
            )
        notify(f"{name} is {kind}, and becomes {becomes}")

    def _order_of(
        self, outputs: Sequence[str], model: Supernet, tokenizer: Tokenizer, name: str
    ) -> Order:
        """Where names do not tell, the head's answers to training rows do."""
        if order := class_ids.order_by_name(outputs, self.classes, self.has_numbered_classes):
            return order
        answers, labels = self._answers_and_labels(model, tokenizer)
        order, share = class_ids.order_by_answers(answers, labels, len(outputs))
        pairs = (f"{own} is {self.classes[i]}" for own, i in zip(outputs, order, strict=True))
        notify(
            f"by the answers of {name}, {', '.join(pairs)}. That makes it right in {share:.0%} of "
            f"{len(labels)} training rows; --labels gives its order instead"
        )
        return order

    def _use(self, order: Order, config: Config) -> None:
        self._order, self._model_config = order, config
        self.renumbers_classes = order != sorted(order)

    def _answers_and_labels(
        self, model: Supernet, tokenizer: Tokenizer
    ) -> tuple[np.ndarray, np.ndarray]:
        """Of some training rows: the head's likeliest outputs, and the places of their classes."""
        raise NotImplementedError

    def _scores(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """In the task's order, on which a binary F1 depends."""
        if order := self._order:
            logits, labels = logits.copy(), labels.copy()
            logits[:, order] = logits[:, : len(order)].copy()
            classes = labels.reshape(len(labels), -1)[:, 0]
            classes[:] = np.array(order)[classes.astype(int)]
        return dict(self.metrics(logits, labels))
