"""Loads a model whose outputs are tags or labels. A head stays if it has all of the data's."""

from collections.abc import Sequence

from ...errors import InputError, notify
from ...limits import MAX_CLASSES
from ...models.loading import stored_config
from ...models.supernet import Supernet
from ...types import Config, Record, Tokenizer
from .class_ids import are_unnamed, output_names
from .task import Loaded
from .text_rows import TextRowsTask, named, reorder_outputs


class NamedOutputs(TextRowsTask):
    kind: str  # of model, for messages
    names: Sequence[str] = ()  # in the order of the model's outputs

    def has_matching_head(self, config: Config) -> bool:
        raise NotImplementedError

    def listed_names(self) -> Sequence[str]:
        """The names that the options give, in an order that may stand for a model's."""
        return self.options.labels

    def names_in_training(self) -> list[str]:
        raise NotImplementedError

    def model_options(self) -> Record:
        return named(self.names)

    def load_start(
        self, name: str | None, pretrained: bool, tokenizer_name: str | None
    ) -> Loaded[Tokenizer]:
        stored = stored_config(str(name)) if pretrained else None
        has_head = stored and self.has_matching_head(stored)
        self.names = outputs = self._names_of(stored, str(name)) if stored and has_head else []
        wanted = self._checked(self.listed_names() or self.names_in_training())
        if not (lacking := [label for label in wanted if label not in outputs]):
            return super().load_start(name, pretrained, tokenizer_name)
        if len(outputs) == len(wanted) and are_unnamed(outputs):
            raise InputError(f"{name} does not name its outputs; give them in order, as --labels")
        if outputs:
            notify(f"{name} has no output for {', '.join(lacking[:5])}, so it gets a new head")
        self.names = wanted
        loaded = super().load_start(name, pretrained, tokenizer_name)
        return self._with_new_head(loaded, str(name)) if pretrained else loaded

    def load_trained(self, name: str, tokenizer_name: str | None) -> Loaded[Tokenizer]:
        loaded = self._load_matching(name, tokenizer_name)
        self.names = self._names_of(config := loaded.model.config, name)
        config.update(named(self.names))
        return loaded

    def load_teacher(self, name: str, tokenizer: Tokenizer) -> Supernet:
        teacher = self._checked_teacher(self._load_matching(name, None), tokenizer, name)
        outputs = self._names_of(teacher.config, name)
        if unshared := {*outputs} ^ {*self.names}:
            odd = min(unshared)
            raise InputError(f"only one of the model and the teacher {name} has the output {odd!r}")
        reorder_outputs(teacher, [outputs.index(label) for label in self.names])
        return teacher

    def _load_matching(self, name: str, tokenizer_name: str | None) -> Loaded[Tokenizer]:
        if (stored := stored_config(name)) and not self.has_matching_head(stored):
            kinds = " and ".join(stored.architectures or ["model"])
            raise InputError(f"{name} is a {kinds}, and not {self.kind}")
        return super().load_trained(name, tokenizer_name)

    def _names_of(self, config: Config, name: str) -> list[str]:
        names, listed = output_names(config, name), self.listed_names()
        if len({*names}) < len(names):
            raise InputError(f"the id2label of {name} has a name twice")
        return self._checked(listed) if are_unnamed(names) and len(listed) == len(names) else names

    def _checked(self, names: Sequence[str]) -> list[str]:
        if "" in names or not 2 <= len({*names}) == len(names) <= MAX_CLASSES:
            raise InputError(
                f"{self.kind} needs 2 to {MAX_CLASSES} different outputs, none of them empty, but "
                f"there are {len(names)}: {[*names][:20]}"
            )
        return list(names)
