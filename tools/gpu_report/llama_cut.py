"""The sides of `llama.py`, on a subnet with 60% of the model's FLOPs."""

from functools import partial

from . import llama

cases = partial(llama.cases, is_cut=True)
