"""Writes one subnet as a standalone model."""

from pathlib import Path

from ..errors import InputError
from ..exporting.onnx_files import check_installed
from ..exporting.writer import ExportResult, export_subnet
from ..files import PathLike
from ..folders import finish_writing
from ..models.model_files import SPACE_FILE, replaceable_model
from ..settings import given
from .options import RunOptions
from .run import Run, SubnetLike
from .sources import Source

_TASK_SETTINGS = (
    *("task", "text_columns", "label_column", "assin_target", "doc_stride"),
    *("source_lang", "target_lang", "label_columns", "prompt_name"),
)


def export(
    source: Source,
    output_dir: PathLike,
    options: RunOptions | None = None,
    *,
    subnet: SubnetLike = "largest",
    onnx: bool = False,
    overwrite: bool = False,
) -> ExportResult:
    """Writes a model that transformers loads, and with `onnx` files for ONNX Runtime too."""
    folder, asked = Path(output_dir), given(options)
    asked |= {"cpu": True, "mixed_precision": "no"}
    is_the_source = isinstance(source, str | Path) and folder.resolve() == Path(source).resolve()
    if is_the_source or (folder / SPACE_FILE).exists():
        raise InputError(f"{folder} holds a supernet; choose another --output_dir")
    if (tokenizer := asked.get("tokenizer_name")) and folder.resolve() == Path(tokenizer).resolve():
        raise InputError(f"the export would replace its tokenizer in {folder}")
    finish_writing(folder)
    replaceable_model(folder, overwrite)
    if onnx:
        check_installed()
    run = Run(source, RunOptions.of(asked))
    settings = {key: getattr(run.options, key) for key in _TASK_SETTINGS}
    settings["max_seq_length"] = run.task.max_length
    parts = run.model, run.subnet(subnet), run.task, run.tokenizer
    return export_subnet(*parts, settings, folder, onnx, overwrite)
