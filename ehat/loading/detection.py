"""Tells from a checkpoint's files which task it is for."""

from contextlib import suppress
from pathlib import Path

from ..data.options import DataOptions
from ..data.readers.chat_records import holds_conversations
from ..data.readers.image_folders import read_images
from ..data.readers.text_files import holds_lines
from ..errors import InputError
from ..models.checkpoints.adapters import merged
from ..models.families import DECODERS, IMAGE_MODELS, SEQ2SEQ_MODELS, TWO_STACKS
from ..models.loading import find_weights, stored_config
from ..models.sbert.module_files import module_list
from ..storage.run_files import stored_settings
from ..tasks.base.class_ids import is_multi_label

_TASKS_BY_HEAD = {"TokenClassification": "tag", "QuestionAnswering": "squad", "MaskedLM": "mlm"}
_CROSS_ENCODER_KEYS = {"sentence_transformers", "sbert_ce_default_activation_function"}


def usual_task(model_type: str) -> str | None:
    if model_type in IMAGE_MODELS:
        return "image"
    if model_type in TWO_STACKS:
        return "seq2seq" if model_type in SEQ2SEQ_MODELS else "translation"
    return "clm" if model_type in DECODERS else None


def evident_task(weights: Path) -> str | None:
    """Returns the task that a checkpoint's files show, if any."""
    if weights.suffix == ".pt":
        return "translation"
    if (config := stored_config(str(weights))) is None:
        return None
    kinds = " ".join(config.architectures or ())
    if config.model_type in IMAGE_MODELS:
        return "image" if "ForImageClassification" in kinds else "image_embed"
    modules = 0 if weights.is_file() else len(module_list(merged(weights), {}))
    if "ForSequenceClassification" in kinds:
        is_cross_encoder = modules == 1 or vars(config).keys() & _CROSS_ENCODER_KEYS
        if config.num_labels == 1 and is_cross_encoder:
            return "rerank"
        return "multilabel" if is_multi_label(config) else "text"
    task = next((task for head, task in _TASKS_BY_HEAD.items() if head in kinds), None)
    if modules and task in (None, "mlm"):  # an embedder's config may still name its pretraining
        return "embed"
    return task or (None if "Regression" in kinds else usual_task(config.model_type))


def reads_images(name: str | None) -> bool:
    with suppress(InputError):  # which the caller will meet again, and report
        return name is not None and evident_task(find_weights(name)) in ("image", "image_embed")
    return False


def task_of(name: str, data: DataOptions) -> str | None:
    """Returns the task of a run or a checkpoint, where its files say. A language model may be only
    the start for another task, so it needs plain text or conversations to be taken for one. So may
    an embedder of images, if those have labels."""
    weights = find_weights(name)
    task = (stored := stored_settings(weights).get("task")) or evident_task(weights)
    files = [*map(Path, data.train_file)]
    if task == "image_embed" and not stored and (folders := files or [*map(Path, data.shards)]):
        has_labels = any(row.label for row in read_images(folders[0], data.label_column, ["train"]))
        return "image" if has_labels else task
    is_prose = files and all(holds_lines(file) or holds_conversations(file) for file in files)
    return None if task in ("mlm", "clm") and (data.text_columns or not is_prose) else task
