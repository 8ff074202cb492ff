"""Loads a classifier for a task, whose classes a trained head may name and order otherwise."""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
import torch

from ...data.collate import Collator
from ...errors import InputError, notify
from ...iteration import batched
from ...models.loading import stored_config
from ...models.supernet import Supernet
from ...types import Config, Record, Tokenizer
from . import class_ids
from .class_ids import Order
from .task import Loaded
from .text_rows import TextRowsTask, Texts, class_keys, named, reorder_outputs

Label = float | tuple[float, float]  # a class's place, a value, or both
Labelled = Iterable[tuple[Texts, Label]]

_MATCHED_ROWS = 512


class ClassifierTask(TextRowsTask):
    """A task with `classes` in an order of its own. A trained head keeps its order and names."""

    has_numbered_classes = True
    _order: Order | None = None

    @property
    def classes(self) -> Sequence[str]:
        """Their names, of which a regression has none."""
        raise NotImplementedError

    def read_train(self) -> dict[str, Labelled]:
        raise NotImplementedError

    def model_options(self) -> Record:
        problem = "single_label_classification" if self.classes else "regression"
        return named(self.classes) | {"problem_type": problem}

    def load_start(
        self, name: str | None, pretrained: bool, tokenizer_name: str | None
    ) -> Loaded[Tokenizer]:
        loaded = super().load_start(name, pretrained, tokenizer_name)
        model, source = loaded.model, str(name)
        if not pretrained or not (stored := stored_config(source)):
            return loaded
        if not class_ids.has_head_to_keep(stored):
            return self._with_new_head(loaded, source)
        if any("SequenceClassification" in kind for kind in stored.architectures or ()):
            self._check_head_may_change(stored, source)
        if self.classes and class_keys(model)[0] not in loaded.new_weights:
            outputs = class_ids.output_names(stored, source)
            order = self._order_of(outputs, model, loaded.tokenizer, source)
            names = [self.classes[place] for place in order]
            is_respelt = list(map(str.casefold, names)) == list(map(str.casefold, outputs))
            model.config.update(named(outputs if is_respelt else names))
            self._use(order)
        return loaded

    def load_trained(self, name: str, tokenizer_name: str | None) -> Loaded[Tokenizer]:
        loaded = self._load_classifier(name, tokenizer_name)
        outputs = class_ids.output_names(config := loaded.model.config, name)
        self.adopt(outputs if len(outputs) > 1 else [])
        self._check_outputs(outputs, name)
        classes = list(self.classes)
        order = class_ids.order_by_name(outputs, classes, are_numbered=True) if classes else []
        if order is None:
            raise InputError(f"the classes of {name}, {outputs[:20]}, do not match {classes[:20]}")
        if classes and class_ids.are_unnamed(outputs) and outputs != classes:
            notify(f"{name} names no classes, so they are {', '.join(classes)}, in order")
            config.update(named(classes))
        self._use(order)
        return loaded

    def load_teacher(self, name: str, tokenizer: Tokenizer) -> Supernet:
        """The teacher, with its outputs put in the student's order."""
        teacher = self._checked_teacher(self._load_classifier(name, None), tokenizer, name)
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
            kinds = " and ".join(config.architectures or ())
            raise InputError(f"{name} is a {kinds}, not a classifier of texts")
        if problem := class_ids.unsupported_problem(config):
            advice = "; its task is multilabel" if class_ids.is_multi_label(config) else ""
            raise InputError(f"{name} is {problem}, which {self.name} does not take{advice}")
        if config.problem_type == "multi_label_classification":  # a reranker's one output
            config.problem_type = None
        return loaded

    def _check_outputs(self, outputs: Sequence[str], name: str) -> None:
        if len(outputs) != (needed := len(self.classes) or 1):
            raise InputError(f"{name} has {len(outputs)} outputs, but {self.name} needs {needed}")

    def _check_head_may_change(self, stored: Config, name: str) -> None:
        """Refuses to change a head's kind, unless a named task or `--problem_type` asks for it."""
        kind = class_ids.unsupported_problem(stored)
        if class_ids.ends_in_sigmoid(stored):
            kind = "a model with one output under a sigmoid"
        if kind is None:
            return
        becomes = "a single-label classifier" if self.classes else "a regression"
        is_meant = self.name != "text" or self.options.problem_type != "auto"
        if not is_meant and (self.classes or stored.num_labels > 1):
            advice = (
                "; with regression instead, it keeps its head" if stored.num_labels == 1 else ""
            )
            raise InputError(
                f"{name} is {kind}, which {self.name} does not train. To make it {becomes}, pass "
                f"--problem_type {'classification' if self.classes else 'regression'}{advice}"
            )
        notify(f"{name} is {kind}, and becomes {becomes}")

    def _order_of(
        self, outputs: Sequence[str], model: Supernet, tokenizer: Tokenizer, name: str
    ) -> Order:
        """The head's order. Where its names do not tell, its answers to training rows do."""
        if order := class_ids.order_by_name(outputs, self.classes, self.has_numbered_classes):
            return order
        answers, labels = self._answers_and_labels(model, tokenizer)
        order, share = class_ids.order_by_answers(answers, labels, len(outputs))
        pairs = (f"{label} is {self.classes[i]}" for label, i in zip(outputs, order, strict=True))
        notify(
            f"by the answers of {name}, {', '.join(pairs)}. That makes it right in {share:.0%} of "
            f"{len(labels)} training rows; --labels gives its order instead"
        )
        return order

    def _use(self, order: Order) -> None:
        self._order, self.renumbers_classes = order, order != sorted(order)

    def _answers_and_labels(
        self, model: Supernet, tokenizer: Tokenizer
    ) -> tuple[np.ndarray, np.ndarray]:
        """The head's likeliest outputs for some training rows, and the places of their classes."""
        rows = list(chain(*self.read_train().values()))
        texts, labels = zip(*rows[:: -(-len(rows) // _MATCHED_ROWS)], strict=True)
        length, answers = min(self.max_length, model.max_length), []
        for chunk in batched(texts, 32):
            batch = Collator(model).inputs(self._tokens(chunk, tokenizer, length))
            with torch.no_grad():
                logits = model(**batch, **model.scoring_options(batch)).logits
            answers += logits[:, : len(self.classes)].argmax(1).tolist()
        return np.array(answers), np.array(labels).reshape(len(labels), -1)[:, 0].astype(int)
