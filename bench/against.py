"""Times this checkout against another on the CPU, turn by turn, each in a process of its own.

    git worktree add ../old COMMIT && (cd ../old && python setup.py build_ext --inplace)
    python -m bench.against ../old [CASE ...]

Prints each case's time here over that in the other checkout, with its standard error.
"""

import argparse
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

ROUNDS = {"BERT step": 24, "GPT-2 step": 8, "Llama step": 8, "HAT step": 8}
ROUNDS |= {"sentence": 150, "Llama decoding": 30, "HAT decoding": 30}


def make(case):
    """A function of the round's number. It uses only what both checkouts have."""
    import random

    import torch
    import transformers

    import ehat
    import ehat_kernels as ek
    from bench.test_generators import cached_decode, hat_batch, hat_model
    from bench.test_llama import SMOLLM2
    from bench.workload import stream

    torch.manual_seed(0)
    if case.startswith("HAT"):
        model, batch = hat_model(False), hat_batch(random.Random(0), 32768, 1024)
    elif case in ("BERT step", "sentence"):
        model = ehat.SupernetForSequenceClassification(transformers.BertConfig())
        batch = stream(model.load_space("ehat"), 1)[0][1]
    else:
        llama = transformers.LlamaConfig(**SMOLLM2, tie_word_embeddings=True)
        model = ehat.SupernetForCausalLM(llama if "Llama" in case else transformers.GPT2Config())
        batch = dict.fromkeys(("input_ids", "labels"), torch.randint(4, 999, (2, 256)))
    space = "ehat" if model.config.model_type in ("bert", "gpt2") else "default"
    subnets = model.load_space(space).sample_distinct(8, seed=0)
    optimizer, ids = ek.SlicedAdamW(model.parameters(), 2e-5), torch.randint(4, 999, (1, 26))
    model.train(case.endswith("step"))

    def step(subnet):
        model(**batch, subnet=subnet).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    @torch.no_grad()
    def answer(subnet):
        if case == "HAT decoding":
            return cached_decode(model, subnet, ids, ids.T.expand(-1, 4))
        if case == "Llama decoding":
            return model.generate(ids, subnet=subnet, min_new_tokens=12, max_new_tokens=12)
        return [model(ids, subnet=subnet) for _ in range(3)]

    work = step if model.training else answer
    work(model.full_subnet)
    return lambda number: work(subnets[number % len(subnets)])


def serve(case):
    work = make(case)
    for line in sys.stdin:
        start = time.perf_counter()
        work(int(line))
        print(time.perf_counter() - start, flush=True)


def compare_times(case, checkouts):
    def seconds(worker, number):
        print(number, file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    program = f"import runpy; runpy.run_path({__file__!r})['serve']({case!r})"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        here, there = (
            stack.enter_context(
                subprocess.Popen([sys.executable, "-c", program], cwd=checkout, **pipes)
            )
            for checkout in checkouts
        )
        ratios = []
        for number in range(-1, ROUNDS[case]):  # the first warms up
            order = (here, there) if number % 2 else (there, here)
            taken = {worker: seconds(worker, number) for worker in order}
            ratios.append(taken[here] / taken[there])
    error = statistics.stdev(ratios[1:]) / ROUNDS[case] ** 0.5
    print(f"{case}: {statistics.geometric_mean(ratios[1:]):.3f} ± {error:.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("other", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(ROUNDS))
    args = parser.parse_args()
    for name in args.cases or ROUNDS:
        compare_times(name, (Path(__file__).parents[1], args.other))
