"""Images: their classes, or their vectors. The model's own processor prepares them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models import auto

from ..data.examples import Dataset
from ..data.label_columns import check_enough, find_classes
from ..data.label_text import Classes, class_name, is_mark, is_number
from ..data.readers.image_folders import (
    KEY_COLUMN,
    ImageRow,
    check_images,
    read_images,
    split_folders,
    write_listing,
)
from ..data.splitting import RowLayout
from ..errors import InputError, notify
from ..evaluation import metrics
from ..evaluation.dev_set import DevSet
from ..iteration import batched
from ..models.heads.images import (
    ImageSupernet,
    SupernetForImageClassification,
    SupernetForImageEmbedding,
)
from ..models.loading import find_weights, load_model, stored_config
from ..models.supernet import Supernet
from ..storage.model_files import PROCESSOR_FILE
from ..types import Batch, Config, Example, Prediction
from .base.class_ids import are_unnamed, ends_in_sigmoid, is_multi_label, output_names
from .base.task import Loaded, Predict, Task
from .base.text_rows import named

_SPLITS = {"train": ["train"], "validation": ["validation", "test"]}
_SOURCE_BATCH = 16


class ImageTask(Task[None]):
    """What the tasks on images share. An example names its file, so they need no tokenizer."""

    reads_user_files = True
    _model: ImageSupernet

    def fit_length(self, model: Supernet, tokenizer: None, is_chosen: bool) -> None:
        self._model = cast(ImageSupernet, model)
        self.max_length = self.usual_length = model.max_length

    def as_file(self, path: Path, scratch: Path, split: str = "train") -> Path:
        rows, listing = self._rows(path, split), scratch / f"{path.resolve().stem}.jsonl"
        return write_listing(rows, self.options.label_column, listing)

    def row_layout(self, path: Path) -> RowLayout:
        return RowLayout(KEY_COLUMN, [self.options.label_column])

    def load_start(self, name: str | None, pretrained: bool, tokenizer_name: str | None) -> Loaded:
        return self._load(str(name), tokenizer_name, pretrained, **self.model_options())

    def load_teacher(self, name: str, tokenizer: None) -> Supernet:
        return self.load_trained(name, None).model

    def export_tokenizer(self, tokenizer: None, model: Supernet, folder: Path) -> list[Batch]:
        """Returns what the export's own processor makes of an image, which must be eHAT's input."""
        from PIL import Image

        image = Image.fromarray(
            np.random.default_rng(0).integers(256, size=(90, 70, 3), dtype="u1")
        )
        served = auto.AutoImageProcessor.from_pretrained(folder)
        pixels = served([image, image.rotate(90)], return_tensors="pt")["pixel_values"]
        ours = model.input_format.collate([{"image": image}])["pixel_values"]
        if (
            not ours.equal(pixels[:1])
            or ours.shape != model.example_inputs(1, 1)["pixel_values"].shape
        ):
            raise InputError(
                "the export's image processor does not suit it, so nothing was written"
            )
        return [{"pixel_values": pixels}]

    def inputs(self, path: Path, tokenizer: None) -> Dataset:
        split = "validation" if str(path) == self.options.validation_file else "train"
        check_images(rows := self._rows(path, split))
        return [{"image": row.file} for row in rows]

    def predict(
        self, path: Path, tokenizer: None, predict: Predict, batch_size: int
    ) -> Iterator[Prediction]:
        for rows in batched(read_images(path, self.options.label_column), batch_size):
            outputs = predict([{"image": row.file} for row in rows])
            for row, output in zip(rows, outputs, strict=True):
                yield Prediction(image=row.file) | self._prediction(output)

    def _prediction(self, output: Tensor) -> Prediction:
        raise NotImplementedError

    def _load(
        self, name: str, tokenizer_name: str | None, pretrained: bool = True, **options: object
    ) -> Loaded[None]:
        if tokenizer_name:
            raise InputError("a model of images takes no --tokenizer_name")
        model, new = load_model(self.model_class, name, pretrained, **options)
        if PROCESSOR_FILE not in model.source_files:
            raise InputError(f"{name} has no {PROCESSOR_FILE}; save its image processor with it")
        return Loaded(model, None, new)

    def _rows(self, path: Path, split: str) -> list[ImageRow]:
        return read_images(path, self.options.label_column, _SPLITS[split])

    def _matching_files(self, split: str, patterns: Sequence[str]) -> list[Path]:
        options = self.options
        is_named = options.train_file if split == "train" else options.validation_file
        if is_named or not options.data_dir:
            return super()._matching_files(split, ())
        if not (folder := Path(options.data_dir)).is_dir() or not split_folders(folder):
            raise InputError(
                f"--data_dir must hold the folders train and validation. To have images of "
                f"{folder} held out instead, give it as --train_file"
            )
        return [folder]


class ImageClassification(ImageTask):
    """The task `image`. A trained head stays if it has all of the data's classes."""

    model_class = SupernetForImageClassification
    unlabelled_target = "source_labels"

    def load_start(self, name: str | None, pretrained: bool, tokenizer_name: str | None) -> Loaded:
        stored, wanted = stored_config(source := str(name)), self._classes_in_training()
        if pretrained and stored and _has_classes(stored):
            outputs = output_names(stored, source)
            if are_unnamed(outputs) and len(outputs) == len(wanted) and self.options.labels:
                return self._load(source, tokenizer_name, **named(wanted))
            if outputs == wanted or (not self.options.labels and _covers(outputs, wanted)):
                return self._load(source, tokenizer_name)
            notify(f"{name} has other classes than the images, so it gets a new head")
        problem = {"problem_type": "single_label_classification"}
        model, _, new = self._load(source, tokenizer_name, pretrained, **named(wanted), **problem)
        head = cast(SupernetForImageClassification, model).classifier
        torch.nn.init.normal_(head.weight, std=model.config.initializer_range)
        torch.nn.init.zeros_(head.bias)
        return Loaded(model, None, sorted({*new, "classifier.bias", "classifier.weight"}))

    def load_trained(self, name: str, tokenizer_name: str | None) -> Loaded[None]:
        model, _, new = loaded = self._load(name, tokenizer_name)
        if new:
            raise InputError(f"{name} is not trained for {self.name}: it lacks {new[0]}")
        outputs, listed = output_names(model.config, name), self.options.labels
        if are_unnamed(outputs) and len(listed) == len(outputs):
            model.config.update(named(listed))
        return loaded

    def load_teacher(self, name: str, tokenizer: None) -> Supernet:
        teacher = super().load_teacher(name, tokenizer)
        if teacher.class_names != self._model.class_names:
            raise InputError(f"the teacher {name} has other classes than the model, or their order")
        return teacher

    def train_data(self, tokenizer: None) -> dict[str, Dataset]:
        return {name: self._examples(path, "train") for name, path in self._corpora().items()}

    def dev_sets(self, tokenizer: None) -> dict[str, DevSet]:
        examples = self._examples(self._files("validation")[0], "validation")
        counts = np.bincount([example["labels"] for example in examples])
        constant = {"accuracy": float(counts.max() / counts.sum())}
        return {"": DevSet(examples, metrics.accuracy, constant)}

    def _labelled(self, path: Path, split: str) -> list[tuple[str, str]]:
        rows, skipped = self._rows(path, split), {*map(class_name, self.options.skip_labels)}
        if all(label is None for _, label in rows):
            raise InputError(
                f"the images of {path} have no labels; put each class in a folder of its own, or "
                f"list them in a metadata.csv with file_name and {self.options.label_column}"
            )
        labelled = [(file, label or "") for file, label in rows]
        kept = [
            row for row in labelled if class_name(row[1]) not in skipped and not is_mark(row[1])
        ]
        if not kept:
            raise InputError(f"{path} has no image with a label")
        if len(kept) < len(rows):
            notify(f"{path}: left out {len(rows) - len(kept)} images for their labels")
        return kept

    def _classes_in_training(self) -> list[str]:
        if listed := [*dict.fromkeys(map(class_name, self.options.labels))]:
            check_enough(listed)
            return listed
        rows = [row for path in self._files("train") for row in self._labelled(path, "train")]
        if all(is_number(label) for _, label in rows):  # however many, they are no amounts here
            check_enough(numbers := [*{class_name(label) for _, label in rows}])
            return sorted(numbers, key=lambda name: float(name.replace(",", ".")))
        return find_classes(rows, may_be_values=False)

    def _examples(self, path: Path, split: str) -> list[Example]:
        if not _has_classes(config := self._model.config, must_say_so=False):
            raise InputError("labelled images need a model that gives each image one class")
        rows, names = self._labelled(path, split), output_names(config, "the model")
        check_images([ImageRow(*row) for row in rows])
        classes = Classes(names, numbered=not any(map(is_number, names)))
        return [{"image": file, "labels": classes.parse(label, file)} for file, label in rows]

    def _prediction(self, output: Tensor) -> Prediction:
        config = self._model.config
        if is_multi_label(config):
            by_label = dict(zip(self._model.class_names, output.sigmoid().tolist(), strict=True))
            return {"labels": [x for x in by_label if by_label[x] > 0.5], "probabilities": by_label}
        if config.problem_type == "regression":
            return {"value": float(output[0])}
        probabilities = output.sigmoid() if ends_in_sigmoid(config) else output.softmax(0)
        label = config.id2label[int(probabilities.argmax())]
        return {"label": label, "probability": float(probabilities.max())}


def _has_classes(config: Config, must_say_so: bool = True) -> bool:
    is_classifier = "ForImageClassification" in " ".join(config.architectures or ())
    is_plain = config.problem_type in (None, "single_label_classification")
    return (is_classifier or not must_say_so) and is_plain and config.num_labels > 1


def _covers(outputs: Sequence[str], wanted: Sequence[str]) -> bool:
    """Whether a head has all the classes, by name or by id. Numbers that only count a few classes
    are the user's own, and no ids of a larger head."""
    counts = [[*map(str, range(first, first + len(wanted)))] for first in (0, 1)]
    are_ids = len(wanted) == len(outputs) or [*wanted] not in counts
    classes = Classes(outputs, numbered=are_ids and not any(map(is_number, outputs)))
    return all(classes.find(name) is not None for name in wanted)


class ImageEmbedding(ImageTask):
    """The task `image_embed`. Subnets learn their source's vectors, and are scored against them."""

    model_class = SupernetForImageEmbedding
    unlabelled_target = "source_vectors"

    def load_start(self, name: str | None, pretrained: bool, tokenizer_name: str | None) -> Loaded:
        if not pretrained:
            raise InputError("an image embedder learns only from the model that it starts as")
        return self.load_trained(str(name), tokenizer_name)

    def load_trained(self, name: str, tokenizer_name: str | None) -> Loaded[None]:
        """Loads any checkpoint, since the pooler that it may lack is never read."""
        with torch.random.fork_rng([]):
            torch.manual_seed(0)  # so that its fingerprint stays the same
            return self._load(name, tokenizer_name)._replace(new_weights=[])

    def learns_from_teacher(self) -> bool:
        return True

    def compares_with_source(self) -> bool:
        return True

    def train_data(self, tokenizer: None) -> dict[str, Dataset]:
        return {name: self.inputs(path, None) for name, path in self._corpora().items()}

    @torch.no_grad()
    def dev_sets(self, tokenizer: None) -> dict[str, DevSet]:
        if not (name := self.options.source_model):
            raise InputError("images are scored against a model's vectors; give --source_model")
        rows = self._rows(self._files("validation")[0], "validation")
        examples: list[Example] = [{"image": row.file} for row in rows]
        source = self.load_trained(str(find_weights(name)), None).model.to(self._model.device)
        self._model.check_teacher(cast(ImageSupernet, source))
        batches = map(source.input_format.collate, batched(examples, _SOURCE_BATCH))
        theirs = torch.cat(
            [source(**batch, return_dict=True).embeddings.cpu() for batch in batches]
        )

        def score(vectors: np.ndarray, _: np.ndarray) -> dict[str, float]:
            cosine = float(F.cosine_similarity(torch.from_numpy(vectors), theirs).mean())
            return {"source_cosine": cosine, "loss": 1 - cosine}

        return {"": DevSet(examples, score, constant={})}

    def _prediction(self, output: Tensor) -> Prediction:
        return {"embedding": output.tolist()}
