"""Runs one part's cases in this process. A part's module has `cases(once)`: functions by name."""

import argparse
import gc
import time
import traceback
from functools import partial
from importlib import import_module

import torch

from .processes import append

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part")
    parser.add_argument("--once", action="store_true", help="launch each kernel, and time nothing")
    parser.add_argument("--results", help="without it, a failure is raised at the end")
    parser.add_argument("--deadline", type=float, default=float("inf"))
    parser.add_argument("--shard", type=int, nargs=2, default=(0, 1))
    parser.add_argument("--case", default="", help="only the cases whose names begin so")
    parser.add_argument("--skip", nargs="*", default=())
    args = parser.parse_args()
    emit = partial(append, args.results) if args.results else lambda **row: print(row)
    cases = import_module(f"{__package__}.{args.part}").cases(args.once)
    (shard, shards), failures = args.shard, 0
    for name in [name for name in cases if name.startswith(args.case)][shard::shards]:
        if name in args.skip:
            continue
        about, start = {"part": args.part, "case": name}, time.time()
        if start > args.deadline - 3:
            emit(**about, skipped="there was no time left")
            continue
        emit(case=name, started=[args.part, shard])
        torch.manual_seed(0)
        try:
            result = cases[name]() or {}
        except Exception as error:
            if ON_GPU:
                torch.cuda.synchronize()  # raises if the fault has poisoned this process
            summary = f"{type(error).__name__}: {error}"[:400]
            result, failures = {"error": summary, "log": traceback.format_exc()[-4000:]}, 1
        emit(**about, seconds=round(time.time() - start, 1), **result)
        gc.collect()
        if ON_GPU:
            torch.cuda.empty_cache()
    return 0 if args.results else failures


if __name__ == "__main__":
    raise SystemExit(main())
