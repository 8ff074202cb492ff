"""Real fine-tuned models: whole they are their source, and a cut one's export is what eHAT ran.

EHAT_ALL_MODELS=1 adds the larger ones, and `-s` shows the differences.
"""

import os

import onnxruntime
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import ehat

TEXTS = [
    "Angela Merkel met the board of Siemens in Munich.",
    "Rain.",
    "Who founded the city of Rome, and when? " * 20,
]
ALL = pytest.mark.skipif(os.environ.get("EHAT_ALL_MODELS") != "1", reason="needs EHAT_ALL_MODELS=1")


def embeddings(name):
    return SentenceTransformer(name, device="cpu").encode(TEXTS, convert_to_tensor=True)


def relevances(name):
    return CrossEncoder(name, device="cpu").predict(
        [(TEXTS[0], x) for x in TEXTS], convert_to_tensor=True
    )


def tag_probabilities(name):
    tagger = transformers.pipeline("token-classification", name, device="cpu", ignore_labels=[])
    return torch.tensor([float(token["score"]) for text in tagger(TEXTS) for token in text])


@pytest.mark.parametrize(
    ("name", "head", "library"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "Embedding", embeddings),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "SequenceClassification", relevances),
        pytest.param("sentence-transformers/all-mpnet-base-v2", "Embedding", embeddings, marks=ALL),
        pytest.param("intfloat/e5-small-v2", "Embedding", embeddings, marks=ALL),
        pytest.param("dslim/bert-base-NER", "TokenClassification", tag_probabilities, marks=ALL),
    ],
)
@torch.no_grad()
def test_a_real_model_whole_and_cut(from_the_hub, name, head, library):
    model = getattr(ehat, f"SupernetFor{head}").from_pretrained(from_the_hub(name))
    texts = ([TEXTS[0]] * 3, TEXTS) if library is relevances else (TEXTS,)
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        *texts, padding=True, return_tensors="pt"
    )

    def as_the_library_gives(out):
        if library is tag_probabilities:
            is_word = (batch["attention_mask"] != 0) & (batch["input_ids"] > 102)
            return out.softmax(2).amax(2)[is_word]
        return out.squeeze(1)

    subnets = list(model.load_space("stock"))
    larger_half = subnets[len(subnets) // 2 :]
    cut = next(subnet for subnet in larger_half if subnet.hidden_size < model.config.hidden_size)
    assert not ehat.export(name, "out", subnet=cut, onnx=True).needs_remote_code
    session = onnxruntime.InferenceSession("out/model.onnx")
    onnx, *_ = session.run(None, {x.name: batch[x.name].numpy() for x in session.get_inputs()})
    whole, ours = (as_the_library_gives(model(**batch, subnet=subnet)[0]) for subnet in (None, cut))
    gaps = {
        "source": whole - library(name),
        "export": ours - library("out"),
        "ONNX": ours - as_the_library_gives(torch.from_numpy(onnx)),
    }
    print(name, {key: f"{gap.abs().max():.1e}" for key, gap in gaps.items()})
    assert all(gap.abs().max() < 1e-4 for gap in gaps.values())
