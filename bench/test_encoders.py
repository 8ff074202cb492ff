"""Real embedders and taggers, on real sentences of mixed lengths."""

import random
import statistics
from pathlib import Path

import huggingface_hub
import pytest
import torch
import torch.nn.functional as F
import transformers

import ehat
import ehat_kernels as ek
from ehat.data.collate import Collator
from ehat.data.readers.table import read_table
from ehat.data.readers.tag_files import read_sentences
from ehat.data.word_pieces import join_words, pieces_of
from ehat.iteration import batched
from ehat.models.checkpoints.export_spec import set_lean

from . import baseline
from .machine import DEVICE, seconds
from .workload import Loop, OwnLoop

DATA = Path(__file__).parents[2] / "shared/data"
EMBEDDER, TAGGER = "sentence-transformers/all-MiniLM-L6-v2", "dslim/bert-base-NER"
ROUNDS, BATCH = 8, 32


@pytest.fixture(autouse=True)
def real_data(rehearsal):
    if rehearsal or not DATA.exists():
        pytest.skip("needs real models, and ../shared/data")
    try:
        huggingface_hub.hf_hub_download(EMBEDDER, "config.json")
    except OSError:
        pytest.skip(f"{EMBEDDER} cannot be downloaded")


def sts_pairs():
    table = read_table(DATA / "glue/STS-B/train.tsv", [["sentence1"], ["sentence2"]])
    return random.Random(0).sample([row.values for row in table], 1000)


def forward_flops(subnet, lengths):
    tokens, pairs, hidden = sum(lengths), sum(n * n for n in lengths), subnet.hidden_size
    return sum(
        (8 * hidden * width + 4 * hidden * ffn_size) * tokens + 4 * width * pairs
        for _, _, width, ffn_size in subnet.layer_shapes()
    )


def test_encoding(compare_times):
    """Both sides tokenise. sentence-transformers sorts by length, and gets its best batch size."""
    from sentence_transformers import SentenceTransformer

    texts = [x for pair in sts_pairs() for x in pair]
    baseline = SentenceTransformer(EMBEDDER, device=str(DEVICE))
    model = ehat.SupernetForEmbedding.from_pretrained(EMBEDDER).to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDER)
    size = min(
        (32, 64, 128),
        key=lambda size: seconds(lambda _: baseline.encode(texts, batch_size=size), 0),
    )
    sides = {
        "baseline": lambda _: baseline.encode(texts, batch_size=size),
        "ehat": lambda _: model.encode(texts, tokenizer),
    }
    lengths = list(map(len, model.tokenised(texts, tokenizer)))
    compare_times(sides, 5, torch.float32, forward_flops(model.full_subnet, lengths))


@pytest.mark.parametrize(("texts", "size"), [(30, 1), (32, 16)], ids=["alone", "in_16s"])
@pytest.mark.parametrize("name", [EMBEDDER, TAGGER], ids=["minilm", "bert"])
@torch.no_grad()
def test_lean_layers(compare_times, tmp_path, name, texts, size):
    """An uncut export against its source, both in transformers on the CPU."""
    kind, loader = ehat.SupernetForEmbedding, transformers.AutoModel
    if name == TAGGER:
        kind = ehat.SupernetForTokenClassification
        loader = transformers.AutoModelForTokenClassification
    supernet, load = kind.from_pretrained(name), loader.from_pretrained
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    set_lean(supernet.config, True)
    supernet.save_export(tmp_path, torch.float32)
    models = {"baseline": load(name), "ehat": load(tmp_path, trust_remote_code=True)}
    runs = batched((text for text, _ in sts_pairs()[:texts]), size)
    batches = [tokenizer(run, padding=True, return_tensors="pt") for run in runs]
    sides = {key: lambda _, x=x: [x(**batch) for batch in batches] for key, x in models.items()}
    compare_times(sides, 5, torch.float32, calls=len(batches))


class Plain(Loop):
    def __init__(self, model, loss):
        super().__init__(
            model.to(DEVICE), torch.optim.AdamW(model.parameters(), 2e-5, fused=True), torch.float32
        )
        self.loss = lambda subnet, batch: loss(model, subnet, batch)


class Ours(OwnLoop):
    def __init__(self, model):
        super().__init__(model.to(DEVICE), ek.SlicedAdamW(model.parameters(), 2e-5), torch.float32)

    def loss(self, subnet, batch):
        return self.model(**batch, subnet=subnet).loss


def compare_steps(compare_times, model, plain, examples):
    """Over subnets of the space `stock`, after a warm-up on the largest."""
    space, rng = model.load_space("stock"), random.Random(0)
    subnets = [space.largest, *(space.sample(rng) for _ in range(ROUNDS))]
    groups = [rng.sample(examples, BATCH) for _ in subnets]
    batches = [Collator(model)(group, []) for group in groups]
    flops = statistics.mean(
        3
        * forward_flops(
            subnet, [len(x) for example in group for key, x in example.items() if "ids" in key]
        )
        for subnet, group in zip(subnets[1:], groups[1:], strict=True)
    )
    loops = {"baseline": plain, "ehat": Ours(model)}
    sides = {
        name: lambda n, loop=loop: loop.step(subnets[n], batches[n]) for name, loop in loops.items()
    }
    compare_times(sides, ROUNDS, torch.float32, flops, statistics.mean)


def test_taggers_step(compare_times):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TAGGER)
    sentences = read_sentences(DATA / "wnut17/wnut17train.conll", ["tokens"], ["tags"])
    pieces = pieces_of([join_words(sentence.words) for sentence in sentences], tokenizer, 512, 0)
    examples = [
        window | {"labels": window["labels"].clip(max=8)}
        for piece in pieces
        for window in piece.windows
    ]

    def loss(model, subnet, batch):
        x, rate = baseline.bert_states(model.bert, subnet, *list(batch.values())[:3])
        logits = baseline.dense(model.classifier, F.dropout(x, rate), model.config.num_labels)
        return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())

    plain = Plain(transformers.BertForTokenClassification.from_pretrained(TAGGER), loss)
    compare_steps(
        compare_times, ehat.SupernetForTokenClassification.from_pretrained(TAGGER), plain, examples
    )


def test_embedders_step(compare_times):
    """With in-batch negatives. The baseline pads each side by itself, and has no projection."""
    model = ehat.SupernetForEmbedding.from_pretrained(EMBEDDER)
    tokenizer, keys = (
        transformers.AutoTokenizer.from_pretrained(EMBEDDER),
        ("input_ids", "pair_input_ids"),
    )
    examples = [
        dict(zip(keys, model.tokenised(pair, tokenizer), strict=True)) for pair in sts_pairs()
    ]

    def loss(body, subnet, batch):
        def vectors(side):
            ids, mask = batch[f"{side}input_ids"], batch[f"{side}attention_mask"]
            x, _ = baseline.bert_states(body, subnet, ids, mask, torch.zeros_like(ids))
            return F.normalize((x * mask[..., None]).sum(1), dim=1)

        return F.cross_entropy(
            20 * vectors("") @ vectors("pair_").T, torch.arange(BATCH, device=DEVICE)
        )

    compare_steps(
        compare_times,
        model,
        Plain(transformers.BertModel.from_pretrained(EMBEDDER), loss),
        examples,
    )
