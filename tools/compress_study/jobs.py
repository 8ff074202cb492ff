"""The study's jobs: each one's texts, and its score on labelled rows that nothing else reads.

Scoring uses only transformers and sentence-transformers, alike for the source and both results.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from seqeval.metrics.sequence_labeling import get_entities

import ehat
from ehat.tasks.table import read_table
from ehat.tasks.tag_files import read_sentences

BLOCK, TEST_BLOCKS = 512, 40
_PAIR = "sentence1", "sentence2"
_KINDS = {"person": "PER", "location": "LOC", "PER": "PER", "LOC": "LOC"}


class Job(NamedTuple):
    model: str
    loader: type
    texts: Callable[[Path], list[str]]
    rows: Callable[[str, Path], np.ndarray]  # from a model's folder, some numbers for each row
    score: Callable[[np.ndarray], float]
    speedup: float = 2
    minutes: float = 20


def columns(path: Path, *names: str) -> list[list[str]]:
    rows = (row.values for row in read_table(path, [[name] for name in names]))
    return [[*column] for column in zip(*rows, strict=True)]


def sst2_rows(folder: str, data: Path) -> np.ndarray:
    texts, labels = columns(data / "glue/SST-2/dev.tsv", "sentence", "label")
    classify = transformers.pipeline("text-classification", folder, trust_remote_code=True)
    answers = (own["label"] in ("POSITIVE", "1") for own in classify(texts, batch_size=16))
    return np.array([own == int(label) for own, label in zip(answers, labels, strict=True)])


def _entities(tags: list[str]) -> set[tuple[str, int, int]]:
    return {(_KINDS[kind], *span) for kind, *span in get_entities(tags) if kind in _KINDS}


@torch.no_grad()
def wnut_rows(folder: str, data: Path) -> np.ndarray:
    """Twice the entities that were found rightly, and all that were found or are true."""
    model = transformers.AutoModelForTokenClassification.from_pretrained(folder)
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(folder), []
    for words, tags, _ in read_sentences(data / "wnut17/emerging.dev.conll", [], ["tags"]):
        batch, found = tokenizer(words, is_split_into_words=True, return_tensors="pt"), {}
        for word, best in zip(batch.word_ids(), model(**batch).logits[0].argmax(1), strict=True):
            found.setdefault(word, model.config.id2label[int(best)])
        own, true = _entities([found.get(n, "O") for n in range(len(words))]), _entities(tags)
        rows.append((2 * len(own & true), len(own) + len(true)))
    return np.array(rows)


def stsb_rows(folder: str, data: Path) -> np.ndarray:
    *sides, scores = columns(data / "glue/STS-B/dev.tsv", *_PAIR, "score")
    model = SentenceTransformer(folder)
    first, second = (model.encode(side, normalize_embeddings=True) for side in sides)
    return np.stack([(first * second).sum(1), np.array(scores, float)], 1)


@torch.no_grad()
def wikitext_rows(folder: str, data: Path) -> np.ndarray:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    blocks = ehat.TextBlocks(data / "wikitext-2/test.txt", tokenizer, BLOCK)
    spread = (blocks[i * (len(blocks) - 1) // TEST_BLOCKS] for i in range(TEST_BLOCKS))
    batches = (torch.tensor([own["input_ids"]]) for own in spread)
    return np.array([float(model(ids, labels=ids).loss) for ids in batches])


def _sentences(data: Path) -> list[str]:
    sides = (columns(data / f"glue/{name}/train.tsv", *_PAIR) for name in ("STS-B", "MNLI"))
    return [*dict.fromkeys(text for both in sides for side in both for text in side)]


JOBS = {
    "sst2": Job(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        transformers.AutoModelForSequenceClassification,
        lambda data: columns(data / "glue/SST-2/train.tsv", "sentence")[0],
        sst2_rows,
        np.mean,
    ),
    "ner": Job(
        "dslim/bert-base-NER",
        transformers.AutoModelForTokenClassification,
        lambda data: [
            " ".join(x.words) for x in read_sentences(data / "wnut17/wnut17train.conll", [], None)
        ],
        wnut_rows,
        lambda rows: rows[:, 0].sum() / rows[:, 1].sum(),
    ),
    "embed": Job(
        "sentence-transformers/all-MiniLM-L12-v2",
        transformers.AutoModel,
        _sentences,
        stsb_rows,
        lambda rows: spearmanr(rows)[0],
    ),
    "llama": Job(
        "HuggingFaceTB/SmolLM2-135M",
        transformers.AutoModelForCausalLM,
        lambda data: (data / "wikitext-2/valid.txt").read_text("utf-8").split("\n"),
        wikitext_rows,
        lambda rows: math.exp(rows.mean()),
        speedup=1.3,
        minutes=40,
    ),
}
