"""Scores and times an SST-2 classifier's int8 file, against its source in fp32 in ONNX Runtime."""

import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers

import ehat

from .jobs import Job, columns


def measured(job: Job, data: Path, export: Path, length: int, scratch: Path) -> dict[str, object]:
    ehat.export(job.model, scratch, onnx=True, overwrite=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    files = scratch / "model.onnx", export / "model_quantized.onnx"
    sessions = [onnxruntime.InferenceSession(file, options) for file in files]

    def answer(session: onnxruntime.InferenceSession, ids: list[int]) -> tuple[int, float]:
        inputs = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), int)}
        start = time.perf_counter()
        return int(session.run(None, inputs)[0].argmax()), time.perf_counter() - start

    # A call needs one before it, which brings its weights back into the caches.
    rounds = range(200)
    times = np.array(
        [[[answer(x, [2000] * length)[1] for _ in range(2)][1] for x in sessions] for _ in rounds]
    )
    texts, labels = columns(data / "glue/SST-2/dev.tsv", "sentence", "label")
    rows = transformers.AutoTokenizer.from_pretrained(job.model)(texts)["input_ids"]
    right = [answer(sessions[1], ids)[0] == int(x) for ids, x in zip(rows, labels, strict=True)]
    return {"speedup": float(np.median(times[:, 0] / times[:, 1])), "rows": right}
