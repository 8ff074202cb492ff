"""Writes entry points as ONNX files, and runs them in ONNX Runtime."""

import logging
import shutil
import warnings
from collections.abc import Collection, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import torch
from torch import Tensor

from ..errors import InputError
from ..models.supernet import Supernet
from ..spaces import TranslationSubnet
from .calls import Calls, EntryPoint
from .entry_points import caches_of, onnx_graphs, positions_of
from .seq2seq_graphs import ENCODER, whole_pass

# torch would take a size of 0 or 1 for a constant, and equal sizes for one and the same.
_EXAMPLE_SIZES = {"batch": 2, "length": 7, "target_length": 5, "new_length": 3, "past_length": 4}
_TOKEN_VECTORS = "last_hidden_state"  # an output for servers, which no check or timing needs
_FUSING_OPSET = 23  # which has attention as one operator


def check_installed() -> None:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise InputError(f"ONNX needs: pip install {' '.join(missing)}")


def write_onnx(
    points: Mapping[str, EntryPoint], names: Collection[str], subnet_model: Supernet, folder: Path
) -> list[str]:
    """Writes the named entry points, and returns the files' names without a suffix."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    graphs = onnx_graphs(points, names, subnet_model)
    for name, point in graphs.items():
        inputs = [*point.axes] if name != "model" else [*map(_optimum_name, point.axes)]
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                point,
                (_example(point, subnet_model), {}),
                input_names=inputs,
                output_names=point.outputs,
                dynamic_shapes=[point.axes],
                opset_version=None if caches_of(subnet_model).past else _FUSING_OPSET,
                dynamo=True,
                verbose=False,
            )
        assert program is not None
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with this machine's paths
        program.save(folder / onnx_file_name(name))
    return [*graphs]


def write_quantised(names: Collection[str], folder: Path) -> None:
    """Adds a quantised copy of each file, with weights of 8 bits and a scale for each output."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    for name in names:
        model = onnx.load(source := folder / onnx_file_name(name))
        target = folder / onnx_file_name(name, quantised=True)
        del model.graph.value_info[:]  # the quantiser transposes weights, and then trips over these
        is_large = Path(f"{source}.data").exists()
        before = logging.root.manager.disable
        logging.disable(logging.WARNING)  # it advises steps that are for static quantising
        try:
            quantize_dynamic(
                model,
                target,
                op_types_to_quantize=["MatMul", "Gather"],
                per_channel=True,
                reduce_range=True,  # or the sums saturate on processors without VNNI
                use_external_data_format=is_large,
            )
        finally:
            logging.disable(before)
        if is_large:  # onnx makes it private
            shutil.copymode(target, f"{target}.data")


def open_onnx(names: Collection[str], folder: Path, quantised: bool = False) -> Calls:
    """A call into ONNX Runtime for each entry point that the named files hold."""
    sessions = {name: _Session(folder / onnx_file_name(name, quantised)) for name in names}
    if "model" in sessions and "position_ids" in sessions["model"].shapes:
        return {"model": sessions["model"].without_past, "decoder": sessions["model"].continuing}
    if ENCODER in sessions:
        return sessions | {"model": lambda batch: whole_pass(sessions, batch)[:1]}
    return sessions


def in_onnx(
    points: Mapping[str, EntryPoint], names: Collection[str], model: Supernet, quantised: bool
) -> Calls:
    """Exports the named entry points and opens them, without keeping any file."""
    with TemporaryDirectory() as scratch:
        files = write_onnx(points, names, model, folder := Path(scratch))
        if quantised:
            write_quantised(files, folder)
        return open_onnx(files, folder, quantised)


def onnx_file_name(name: str, quantised: bool = False) -> str:
    return f"{name}_quantized.onnx" if quantised else f"{name}.onnx"  # as Optimum names it


def _optimum_name(name: str) -> str:
    return name.replace("past.", "past_key_values.")


def _example(point: EntryPoint, subnet_model: Supernet) -> dict[str, Tensor]:
    """Makes inputs to trace the entry point with."""
    if subnet_model.reads_images:
        return subnet_model.example_inputs(_EXAMPLE_SIZES["batch"], subnet_model.max_length)
    (past, memory), example = caches_of(subnet_model), {}
    for name, axes in point.axes.items():
        shape = [_EXAMPLE_SIZES.get(axis, 0) for axis in axes.values()]
        kind, _, place = name.partition(".")
        if kind == "past_key_values":  # Optimum's, of the decoder or of the encoder
            layer, side, part = place.split(".")
            name_here = f"{'past' if side == 'decoder' else 'memory'}.{layer}.{part}"
            heads, size = (past | memory)[name_here]
            example[name] = torch.zeros(shape[0], heads, shape[1], size)
        elif name in past | memory:
            heads, size = (past | memory)[name]
            if name in memory:
                attended = cast(TranslationSubnet, subnet_model.full_subnet).attended_layers
                shape[1] = _EXAMPLE_SIZES["length"] * attended[int(place.partition(".")[0])]
            example[name] = torch.zeros(shape[0], heads, shape[1], size)
        elif name == "encoder_hidden_states":
            example[name] = torch.zeros(*shape, subnet_model.config.hidden_size)
        else:
            example[name] = torch.ones(shape if len(shape) > 1 else (*shape, 1)).long()
    if (end := getattr(subnet_model.input_format, "end_id", None)) is not None:
        example["input_ids"][:, -1] = end
    return example


class _Session:
    """An ONNX file that runs in ONNX Runtime, on torch's tensors."""

    def __init__(self, path: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        # Otherwise its idle threads would take the cores from whatever is timed next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.shapes = {x.name: x.shape for x in self._session.get_inputs()}
        names = [x.name for x in self._session.get_outputs()]
        self._outputs = [name for name in names if name != _TOKEN_VECTORS] or names

    def __call__(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        feed = {name: inputs[name].contiguous().numpy() for name in self.shapes}
        return [*map(torch.from_numpy, self._session.run(self._outputs, feed))]

    def without_past(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        """A GPT's logits for every token."""
        rows, past = len(inputs["input_ids"]), {k: x for k, x in self.shapes.items() if len(x) == 4}
        empty = {name: torch.zeros(rows, shape[1], 0, shape[3]) for name, shape in past.items()}
        return self._with_positions({**inputs, **empty})[:1]

    def continuing(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        """A GPT's logits for the last token, and its cache."""
        renamed = {_optimum_name(name): x for name, x in inputs.items()}
        logits, *present = self._with_positions(renamed)
        return [logits[:, -1], *present]

    def _with_positions(self, inputs: dict[str, Tensor]) -> Sequence[Tensor]:
        positions = positions_of(inputs["attention_mask"])[:, -inputs["input_ids"].size(1) :]
        return self(inputs | {"position_ids": positions})
