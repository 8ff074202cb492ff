"""`make demo`: trains a small supernet from scratch, and profiles, searches and exports it.

The data is generated here, in MRPC's file format. Two sentences tell of the same event in different
words, and each may deny it, once or twice. They are paraphrases if they agree that it did or
did not happen.
"""

import csv
import random
import statistics
import time
from pathlib import Path

import torch
import transformers

import ehat
import ehat.cli
from bench.machine import DEVICE, describe, seconds
from bench.workload import BaselineLoop, EhatLoop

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


def write_data(folder):
    rng, pairs = random.Random(0), {}
    while len(pairs) < 13_000:
        event = {slot: rng.choice(choices) for slot, choices in MEANINGS.items()}
        (first, first_claim), (second, second_claim) = sentence(rng, event), sentence(rng, event)
        pairs[first, second] = int(first_claim == second_claim)
    rows = [(label, *pair) for pair, label in pairs.items()]
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in ("train", rows[1000:]), ("dev", rows[:1000]):
        lines = ["\t".join(map(str, row)) for row in [("Quality", "#1 String", "#2 String"), *part]]
        (folder / f"{name}.tsv").write_text("\n".join(lines) + "\n")
    return rows[:1000]


def write_untrained_model(folder, rows):
    words = sorted({word for _, *pair in rows for text in pair for word in text.split()})
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(
        folder
    )
    config = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        intermediate_size=512,
        max_position_embeddings=128,
    )
    torch.manual_seed(0)
    ehat.SupernetForSequenceClassification(config).save_pretrained(folder)


def encode(tokenizer, rows):
    labels, first, second = map(list, zip(*rows, strict=True))
    batch = tokenizer(first, second, padding=True, return_tensors="pt")
    return {**batch, "labels": torch.tensor(labels)}


def print_speed(config, space, batches):
    loops = {
        "plain slicing": BaselineLoop(config, DEVICE, torch.float32),
        "eHAT": EhatLoop(config, DEVICE, torch.float32),
    }
    rng, times = random.Random(0), {name: [] for name in loops}
    for batch in batches:
        subnet = space.sample(rng)
        for name, loop in loops.items():
            times[name].append(seconds(loop.step, subnet, batch))
    plain, ours = (1e3 * torch.tensor(values[3:]).mean() for values in times.values())
    print(f"\nA training step in fp32 on {describe()}:")
    print(f"  plain slicing {plain:.1f} ms, eHAT {ours:.1f} ms: {plain / ours:.1f} times as fast")


def ehat_command(words):
    print(f"\n$ ehat {words}", flush=True)
    if status := ehat.cli.main(words.split()):
        raise SystemExit(status)


@torch.no_grad()
def print_accuracy(folder, rows):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, trust_remote_code=True
    )
    batch = encode(transformers.AutoTokenizer.from_pretrained(folder), rows)
    correct = model(**batch).logits.argmax(1) == batch["labels"]
    print(f"\nIn transformers, its accuracy is {correct.float().mean():.3f}. Guessing gets 0.53.")


def main():
    started = time.perf_counter()
    transformers.logging.disable_progress_bar()
    dev_rows = write_data(FOLDER / "data")
    write_untrained_model(FOLDER / "untrained", dev_rows)
    ehat_command(
        f"train --task mrpc --data_dir {FOLDER}/data --model_name_or_path {FOLDER}/untrained "
        f"--output_dir {FOLDER} --num_epochs 3 --learning_rate 5e-4 --max_grad_norm 1 --overwrite"
    )
    run, profile, search, small = (
        FOLDER / name for name in ("mrpc", "profile.csv", "search", "small")
    )
    config = transformers.AutoConfig.from_pretrained(run / "last")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "last")
    space = ehat.SearchSpace.load(run / "space.json")
    print_speed(config, space, [encode(tokenizer, dev_rows[i::31]) for i in range(31)])

    ehat_command(f"profile {run} --batch_size 32 --length 32 --output {profile} --overwrite")
    with profile.open(newline="") as file:
        limit = statistics.median(float(row["latency_ms"]) for row in csv.DictReader(file))
    ehat_command(
        f"search {run} --profile {profile} --latency_ms {limit:.3g} --output_dir {search} "
        f"--overwrite --population_size 30 --parent_size 10 --mutation_size 15 "
        f"--crossover_size 15 --evo_iter 4"
    )
    ehat_command(f"export {run} --subnet {search}/best.json --output_dir {small} --overwrite")
    print_accuracy(small, dev_rows)
    print(f"The demo took {time.perf_counter() - started:.0f} s.")


if __name__ == "__main__":
    main()
