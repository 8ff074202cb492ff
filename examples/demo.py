"""`make demo`: trains a small supernet from scratch, times it, and scores some of its subnets.

The data is generated here, in MRPC's file format. Two sentences tell of the same event in different
words, and each may deny it, once or twice. They are paraphrases if they agree that it did or
did not happen.
"""

import random
import time
from pathlib import Path

import torch
import transformers
from rich.console import Console
from rich.table import Table

import ehat
from bench.machine import DEVICE, describe, seconds
from bench.workload import BaselineLoop, EhatLoop
from ehat.cli import main as ehat_command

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
    print(f"  plain slicing {plain:.1f} ms, eHAT {ours:.1f} ms: {plain / ours:.1f} times as fast\n")


@torch.no_grad()
def print_scores(model, space, batch):
    rng = random.Random(1)
    subnets = [space.largest, *(space.sample(rng) for _ in range(3)), space.smallest]
    table = Table(
        "heads", "FFN sizes", "parameters", "accuracy", caption="Guessing scores about 0.53."
    )
    for subnet in sorted(subnets, key=model.count_parameters, reverse=True):
        correct = model(**batch, subnet=subnet).logits.argmax(1) == batch["labels"]
        shape = (" ".join(map(str, sizes)) for sizes in (subnet.num_heads, subnet.ffn_sizes))
        table.add_row(
            *shape, f"{model.count_parameters(subnet):,}", f"{correct.float().mean():.3f}"
        )
    Console().print(table)


def main():
    started = time.perf_counter()
    transformers.logging.disable_progress_bar()
    dev_rows = write_data(FOLDER / "data")
    write_untrained_model(FOLDER / "untrained", dev_rows)
    command = (
        f"train --task mrpc --data_dir {FOLDER}/data --model_name_or_path {FOLDER}/untrained "
        f"--output_dir {FOLDER} --num_epochs 3 --learning_rate 5e-4 --max_grad_norm 1 --overwrite"
    )
    print(f"$ ehat {command}")
    if status := ehat_command(command.split()):
        raise SystemExit(status)

    run = FOLDER / "mrpc"
    model = ehat.SupernetForSequenceClassification.from_pretrained(run / "last")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "last")
    space = ehat.SearchSpace.load(run / "space.json")
    print_speed(model.config, space, [encode(tokenizer, dev_rows[i::31]) for i in range(31)])
    print_scores(model, space, encode(tokenizer, dev_rows))
    print(f"The demo took {time.perf_counter() - started:.0f} s.")


if __name__ == "__main__":
    main()
