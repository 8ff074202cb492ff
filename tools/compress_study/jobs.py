"""The study's jobs: each one's texts, and its score on labelled rows that nothing else reads.

Scoring uses only transformers and sentence-transformers, alike for the source and both results.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from seqeval.metrics.sequence_labeling import get_entities

import ehat
from ehat.data.readers.table import read_table
from ehat.data.readers.tag_files import read_sentences
from ehat.iteration import batched

BLOCK, TEST_BLOCKS, PROMPT = 512, 40, 64
_PAIR = "sentence1", "sentence2"
_KINDS = {"person": "PER", "location": "LOC", "PER": "PER", "LOC": "LOC"}


class Job(NamedTuple):
    model: str
    loader: type
    texts: Callable[[Path], list[str]]
    rows: Callable[[str, Path], np.ndarray]  # from a model's folder, some numbers for each row
    score: Callable[[np.ndarray], float]
    dev_texts: Callable[[Path], list[str]]

    def usual_length(self, data: Path) -> int:
        """The mean of the different texts, or a language model's prompt."""
        if self.loader is transformers.AutoModelForCausalLM:
            return PROMPT
        rows = transformers.AutoTokenizer.from_pretrained(self.model)([*{*self.texts(data)}])
        return round(np.mean([*map(len, rows["input_ids"])]))


def columns(path: Path, *names: str) -> list[list[str]]:
    rows = (row.values for row in read_table(path, [[name] for name in names]))
    return [[*column] for column in zip(*rows, strict=True)]


def sst2_rows(folder: str, data: Path) -> np.ndarray:
    texts, labels = columns(data / "glue/SST-2/dev.tsv", "sentence", "label")
    classify = transformers.pipeline("text-classification", folder, trust_remote_code=True)
    answers = (answer["label"] in ("POSITIVE", "1") for answer in classify(texts, batch_size=16))
    return np.array([answer == int(label) for answer, label in zip(answers, labels, strict=True)])


def _entities(tags: list[str]) -> set[tuple[str, int, int]]:
    return {(_KINDS[kind], *span) for kind, *span in get_entities(tags) if kind in _KINDS}


@torch.no_grad()
def wnut_rows(folder: str, data: Path) -> np.ndarray:
    """Twice the entities that were found rightly, and all that were found or are true."""
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        folder, trust_remote_code=True
    )
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(folder), []
    for words, tags, _ in read_sentences(data / "wnut17/emerging.dev.conll", [], ["tags"]):
        batch, found = tokenizer(words, is_split_into_words=True, return_tensors="pt"), {}
        for word, best in zip(batch.word_ids(), model(**batch).logits[0].argmax(1), strict=True):
            found.setdefault(word, model.config.id2label[int(best)])
        predicted, true = _entities([found.get(n, "O") for n in range(len(words))]), _entities(tags)
        rows.append((2 * len(predicted & true), len(predicted) + len(true)))
    return np.array(rows)


def _similarities(folder: str, sides: list[list[str]], scores: list[str]) -> np.ndarray:
    model = SentenceTransformer(folder, trust_remote_code=True)
    first, second = (model.encode(side, normalize_embeddings=True) for side in sides)
    return np.stack([(first * second).sum(1), np.array(scores, float)], 1)


def stsb_rows(folder: str, data: Path) -> np.ndarray:
    *sides, scores = columns(data / "glue/STS-B/dev.tsv", *_PAIR, "score")
    return _similarities(folder, sides, scores)


def _assin(path: Path) -> list[list[str]]:
    """Both sides' texts, and the similarities."""
    pairs = ElementTree.parse(path).getroot()
    rows = ((x.findtext("t", ""), x.findtext("h", ""), x.attrib["similarity"]) for x in pairs)
    return [[*column] for column in zip(*rows, strict=True)]


def assin_rows(folder: str, data: Path) -> np.ndarray:
    *sides, scores = _assin(data / "assin/assin2-dev.xml")
    return _similarities(folder, sides, scores)


def _assin_sentences(data: Path) -> list[str]:
    sides = (side for file in sorted(data.glob("assin/*train*.xml")) for side in _assin(file)[:2])
    return [*dict.fromkeys(text for side in sides for text in side)]


def _wnut_texts(path: Path) -> list[str]:
    return [" ".join(sentence.words) for sentence in read_sentences(path, [], None)]


@torch.no_grad()
def divergence(job: Job, folder: str, data: Path) -> float:
    """On the dev texts: the mean KL from the source, or for vectors one less their cosine."""
    texts, sides = job.dev_texts(data), []
    for name in job.model, folder:
        if job.loader is transformers.AutoModel:
            model = SentenceTransformer(name, trust_remote_code=True)
            sides.append(model.encode(texts, convert_to_tensor=True))
            continue
        model = job.loader.from_pretrained(name, dtype=torch.float32, trust_remote_code=True)
        tokenizer, found = transformers.AutoTokenizer.from_pretrained(name), []
        tokenizer.pad_token, tokenizer.padding_side = (
            tokenizer.pad_token or tokenizer.eos_token,
            "right",
        )
        for run in batched(sorted(texts, key=len), 16):
            batch = tokenizer(
                run, padding=True, truncation=True, max_length=128, return_tensors="pt"
            )
            logits = model(**batch).logits.log_softmax(-1)
            found.append(logits[batch["attention_mask"].bool()] if logits.dim() == 3 else logits)
        sides.append(torch.cat(found))
    if job.loader is transformers.AutoModel:
        return float(1 - F.cosine_similarity(*sides).mean())
    return float(F.kl_div(sides[1], sides[0], reduction="batchmean", log_target=True))


@torch.no_grad()
def wikitext_rows(folder: str, data: Path) -> np.ndarray:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    blocks = ehat.TextBlocks(data / "wikitext-2/test.txt", tokenizer, BLOCK)
    spread = (blocks[i * (len(blocks) - 1) // TEST_BLOCKS] for i in range(TEST_BLOCKS))
    batches = (torch.tensor([block["input_ids"]]) for block in spread)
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
        lambda data: columns(data / "glue/SST-2/dev.tsv", "sentence")[0],
    ),
    "ner": Job(
        "dslim/bert-base-NER",
        transformers.AutoModelForTokenClassification,
        lambda data: _wnut_texts(data / "wnut17/wnut17train.conll"),
        wnut_rows,
        lambda rows: rows[:, 0].sum() / rows[:, 1].sum(),
        lambda data: _wnut_texts(data / "wnut17/emerging.dev.conll"),
    ),
    "embed": Job(
        "sentence-transformers/all-MiniLM-L12-v2",
        transformers.AutoModel,
        _sentences,
        stsb_rows,
        lambda rows: spearmanr(rows)[0],
        lambda data: columns(data / "glue/STS-B/dev.tsv", "sentence1")[0],
    ),
    "assin": Job(
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        transformers.AutoModel,
        _assin_sentences,
        assin_rows,
        lambda rows: spearmanr(rows)[0],
        lambda data: _assin(data / "assin/assin2-dev.xml")[0],
    ),
    "llama": Job(
        "HuggingFaceTB/SmolLM2-135M",
        transformers.AutoModelForCausalLM,
        lambda data: (data / "wikitext-2/valid.txt").read_text("utf-8").split("\n"),
        wikitext_rows,
        lambda rows: math.exp(rows.mean()),
        lambda data: [
            line
            for line in (data / "wikitext-2/test.txt").read_text("utf-8").split("\n")
            if line[400:]
        ][::40],
    ),
}
