"""`make demo`: trains a small classifier on generated data, and runs `ehat compress` on it.

Two sentences tell of the same event in different words, and each may deny it, once or twice. They
are paraphrases if they agree that it did or did not happen.
"""

import random
import time
from pathlib import Path

import torch
import transformers

import ehat
import ehat.cli
from ehat.storage.files import write_records

FOLDER = Path("build/demo")
MEANINGS = {
    "who": ["doctor physician", "child kid", "lawyer attorney", "thief burglar"],
    "did": ["bought purchased", "repaired fixed", "lost misplaced", "found discovered"],
    "what": ["bicycle bike", "sofa couch", "telephone phone", "car automobile"],
}
TEMPLATES = [
    "the {who} {never} {did} a {what} .",
    "a {what} was {never} {did} by the {who} .",
    "the {who} has {never} {did} a {what} .",
]
AFFIRMING = ["", "it is true that", "according to the morning paper ,"]
DENYING = ["it is false that", "it is a lie that"]


def sentence(rng, meanings):
    """A sentence, and whether it says that the event happened."""
    words = {slot: rng.choice(pair.split()) for slot, pair in meanings.items()}
    denies, negates = rng.random() < 0.25, rng.random() < 0.25
    clause = rng.choice(TEMPLATES).format(never="never" * negates, **words)
    text = f"{rng.choice(DENYING if denies else AFFIRMING)} {clause}"
    return " ".join(text.split()), denies == negates


def make_rows():
    rng, pairs = random.Random(0), {}
    while len(pairs) < 13_000:
        event = {slot: rng.choice(choices) for slot, choices in MEANINGS.items()}
        (first, first_claim), (second, second_claim) = sentence(rng, event), sentence(rng, event)
        pairs[first, second] = "same" if first_claim == second_claim else "different"
    return [{"text": a, "text_pair": b, "label": label} for (a, b), label in pairs.items()]


def write_untrained_model(folder, rows):
    words = sorted({word for row in rows for word in f"{row['text']} {row['text_pair']}".split()})
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    vocabulary = {token: i for i, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    config = transformers.BertConfig(
        vocab_size=len(tokens),
        hidden_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        intermediate_size=512,
        max_position_embeddings=128,
    )
    torch.manual_seed(0)
    ehat.SupernetForSequenceClassification(config).save_pretrained(folder)


def ehat_command(arguments):
    print(f"\n$ ehat {arguments}", flush=True)
    if status := ehat.cli.main(arguments.split()):
        raise SystemExit(status)


def main():
    started, rows = time.perf_counter(), make_rows()
    transformers.logging.disable_progress_bar()
    write_untrained_model(FOLDER / "untrained", rows)
    write_records(FOLDER / "labelled.csv", rows[:9000])
    write_records(
        FOLDER / "texts.csv",
        ({"text": x["text"], "text_pair": x["text_pair"]} for x in rows[9000:-500]),
    )
    print("First, a model to stand in for your own.")
    ehat_command(
        f"train --model_name_or_path {FOLDER}/untrained --train_file {FOLDER}/labelled.csv "
        f"--space full --num_epochs 3 --learning_rate 5e-4 --max_grad_norm 1 "
        f"--output_dir {FOLDER} --overwrite"
    )
    ehat_command(
        f"compress {FOLDER}/text --data {FOLDER}/texts.csv --speedup 2 --minutes 0.5 "
        f"--output_dir {FOLDER}/small --overwrite"
    )
    classify = transformers.pipeline("text-classification", str(FOLDER / "small/2x"))
    labels = [row.pop("label") for row in rows[-500:]]
    right = sum(row["label"] == x for row, x in zip(classify(rows[-500:]), labels, strict=True))
    print(f"\nIn transformers, it gets {right} of 500 new pairs right. Guessing gets about 265.")
    print(f"The demo took {time.perf_counter() - started:.0f} s.")


if __name__ == "__main__":
    main()
