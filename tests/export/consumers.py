"""Serves models from raw text as their users would, in whichever transformers is installed.

`consumers.py resave FOLDER...` writes each checkpoint anew. `consumers.py serve JOBS` reads a JSON
list of [folder, kind, backend], and writes the answers to JOBS.answers.
"""

import functools
import json
import sys
import traceback
from pathlib import Path

import torch
import transformers

sys.modules["ehat"] = sys.modules["ehat_kernels"] = None
TEXTS = Path("texts.txt").read_text().splitlines() if Path("texts.txt").exists() else []


def resave(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    model = getattr(transformers, config.architectures[0]).from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"additional_special_tokens": ["z"]})
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def probabilities(folder, backend, **options):
    classify = transformers.pipeline("text-classification", folder, device="cpu", **options)
    return [result["score"] for result in classify(TEXTS)]


def vectors(folder, backend, **options):
    from sentence_transformers import SentenceTransformer

    options |= {"model_kwargs": {"export": False}} if backend == "onnx" else {}
    model = SentenceTransformer(folder, device="cpu", backend=backend, **options)
    return model.encode(TEXTS).flatten().tolist()


def continuation(folder, backend, **options):
    """The first text's loss, and its next tokens, which go through the cache."""
    loader = transformers.AutoModelForCausalLM
    if backend == "onnx":
        from optimum.onnxruntime import ORTModelForCausalLM as loader
    model = loader.from_pretrained(folder, **options)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS[0], return_tensors="pt")
    ids, logits = inputs["input_ids"][0], model(**inputs).logits[0]
    loss = torch.nn.functional.cross_entropy(logits[:-1], ids[1:])
    return [loss.item(), *model.generate(**inputs, max_new_tokens=3)[0, len(ids) :].tolist()]


def written(folder, backend, **options):
    loader = transformers.AutoModelForSeq2SeqLM
    if backend == "onnx":
        from optimum.onnxruntime import ORTModelForSeq2SeqLM as loader
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    ids = loader.from_pretrained(folder, **options).generate(**inputs, num_beams=2)
    return tokenizer.batch_decode(ids, skip_special_tokens=True)


def image_answer(folder, backend, kind, **options):
    """A classifier's first probability, or an embedder's vector."""
    task = "image-classification" if kind == "image" else "image-feature-extraction"
    if backend == "onnx":
        from optimum.onnxruntime import ORTModelForImageClassification

        model = ORTModelForImageClassification.from_pretrained(folder)
        image = transformers.image_utils.load_image("picture.png")
        inputs = transformers.AutoImageProcessor.from_pretrained(folder)(image, return_tensors="pt")
        return [model(**inputs).logits.softmax(1).max().item()]
    answer = transformers.pipeline(task, folder, device="cpu", **options)("picture.png")[0]
    return [answer["score"]] if kind == "image" else answer[0]


command, *arguments = sys.argv[1:]
torch.set_grad_enabled(False)
if command == "resave":
    for folder in arguments:
        resave(folder)
else:
    answers = []
    for folder, kind, backend in json.loads(Path(arguments[0]).read_text()):
        serve = {
            "text": probabilities,
            "embed": vectors,
            "clm": continuation,
            "seq2seq": written,
        }.get(kind)
        serve = serve or functools.partial(image_answer, kind=kind)
        options = {"trust_remote_code": True} if any(Path(folder).glob("modeling_*")) else {}
        try:
            answers.append(serve(folder, backend, **options))
        except Exception:  # so that one run shows all that fail
            answers.append(traceback.format_exc(-3))
    Path(f"{arguments[0]}.answers").write_text(json.dumps(answers))
