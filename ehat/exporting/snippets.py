"""The line of Python that loads an export."""

from pathlib import Path


def loading_call(path: Path, loader: str, needs_remote_code: bool, widens: bool = False) -> str:
    """Returns the call that loads an export. If it `widens`, 16-bit weights load as fp32."""
    arguments = [repr(str(path))] + (["trust_remote_code=True"] if needs_remote_code else [])
    if loader == "SentenceTransformer":
        arguments += ["model_kwargs={'dtype': 'float32'}"] if widens else []
        return f"sentence_transformers.{loader}({', '.join(arguments)})"
    arguments += ["dtype='float32'"] if widens else []
    return f"transformers.{loader}.from_pretrained({', '.join(arguments)})"


def onnx_loading_call(file: Path) -> str:
    return f"onnxruntime.InferenceSession({str(file)!r})"


def optimum_loading_call(folder: Path, quantised: bool) -> str:
    """Returns the call that loads an encoder-decoder's three files."""
    arguments = [repr(str(folder))]
    for part in ("encoder", "decoder", "decoder_with_past") if quantised else ():
        arguments.append(f"{part}_file_name='{part}_model_quantized.onnx'")
    return f"optimum.onnxruntime.ORTModelForSeq2SeqLM.from_pretrained({', '.join(arguments)})"


def as_program(call: str) -> str:
    module = "optimum.onnxruntime" if call.startswith("optimum.") else call.partition(".")[0]
    return f"import {module}\n\nmodel = {call}"


def library_of(loader: str) -> str:
    return "sentence-transformers" if loader == "SentenceTransformer" else "transformers"
