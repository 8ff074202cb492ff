"""What the tasks share that start from a checkpoint of transformers', with its tokenizer."""

from collections.abc import Sequence
from pathlib import Path

from ...data.tokenising import add_end_tokens, adds_end_tokens
from ...errors import InputError
from ...models.families import DECODERS
from ...models.loading import load_model, load_tokenizer
from ...models.sbert import cross_encoders
from ...models.supernet import Supernet
from ...storage.model_files import SETTINGS_FILE
from ...types import Batch, Tokenizer
from .served_tokenizer import batches_from_text, save_for_serving
from .task import Loaded, Task


class PretrainedTask(Task[Tokenizer]):
    reads_user_files = True

    def fit_length(self, model: Supernet, tokenizer: Tokenizer, is_chosen: bool) -> None:
        self.max_length = min(self.max_length, model.max_length)
        tokenizer.model_max_length = model.max_length

    def load_start(
        self, name: str | None, pretrained: bool, tokenizer_name: str | None
    ) -> Loaded[Tokenizer]:
        assert name is not None
        model, new = load_model(self.model_class, name, pretrained, **self.model_options())
        loaded = Loaded(model, tokenizer_of(tokenizer_name or name, model), new)
        if new:
            drop_cross_encoder_files(model)
        self._ready_tokenizer(
            loaded, name, tokenizer_name, has_new_head=bool(new) or not pretrained
        )
        return loaded

    def load_trained(self, name: str, tokenizer_name: str | None) -> Loaded[Tokenizer]:
        model, new = load_model(self.model_class, name)
        if new:
            raise InputError(f"{name} is not trained for {self.name}: it lacks {new[0]}")
        loaded = Loaded(model, tokenizer_of(tokenizer_name or name, model), [])
        self._ready_tokenizer(loaded, name, tokenizer_name, has_new_head=False)
        return loaded

    def load_teacher(self, name: str, tokenizer: Tokenizer) -> Supernet:
        return self._checked_teacher(self.load_trained(name, None), tokenizer, name)

    def export_tokenizer(self, tokenizer: Tokenizer, model: Supernet, folder: Path) -> list[Batch]:
        save_for_serving(tokenizer, model, folder)
        return batches_from_text(self, tokenizer, model, folder)

    def encode_texts(self, texts: Sequence[Sequence[str]], tokenizer: Tokenizer) -> list[list[int]]:
        return [tokenizer(*row, truncation=True)["input_ids"] for row in texts]

    def _checked_teacher(
        self, loaded: Loaded[Tokenizer], student: Tokenizer, name: str
    ) -> Supernet:
        """The loaded model, if it reads the tokens that the student's tokenizer gives."""
        if loaded.tokenizer.get_vocab() != student.get_vocab():
            raise InputError(f"the teacher {name} has another vocabulary than the model")
        differ = adds_end_tokens(loaded.tokenizer) != adds_end_tokens(student)
        if differ and not self.model_class.is_language_model:
            raise InputError(
                f"only one of the model and the teacher {name} ends each text with a token; start "
                f"from the teacher, as --model_name_or_path"
            )
        return loaded.model

    def _ready_tokenizer(
        self, loaded: Loaded[Tokenizer], name: str, tokenizer_name: str | None, has_new_head: bool
    ) -> None:
        """Gives a GPT's new head an end token after each text, and a trained one what it knows."""
        model, tokenizer, _ = loaded
        if model.config.model_type not in DECODERS:
            return
        is_run = Path(name, SETTINGS_FILE).exists()
        knew_them = getattr(model.config, "ehat_reads_end_token", is_run)
        if has_new_head or (tokenizer_name and is_run and knew_them):
            add_end_tokens(tokenizer)
        still_knows_them = knew_them and not has_new_head
        model.config.ehat_reads_end_token = adds_end_tokens(tokenizer) or still_knows_them
        if "token_type_ids" in (inputs := tokenizer.model_input_names):
            if not has_new_head and not is_run:
                raise InputError(f"{name} is a GPT with token_type_ids, which eHAT does not read")
            tokenizer.model_input_names = [key for key in inputs if key != "token_type_ids"]
            tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names


def drop_cross_encoder_files(model: Supernet) -> None:
    """Drops sentence-transformers' files, which describe the head that the model had."""
    files = model.source_files.items()
    model.source_files = {name: x for name, x in files if name not in cross_encoders.FILES}


def tokenizer_of(name: str, model: Supernet) -> Tokenizer:
    tokenizer = load_tokenizer(name, model.config)
    tokenizer.model_max_length = int(min(tokenizer.model_max_length, model.max_length))
    return tokenizer
