"""A job for `offline`: a tape's launches, as Triton's real launcher hands them to the driver."""

import struct

import torch

import ehat
from ehat.models.layers.packing import Tokens
from ehat_kernels import Offsets
from ehat_kernels.plans import taped

from .driver import entry, install, signature
from .models import tiny_config


def replay_a_layer():
    """For the rehearsal and then for a replay, each launch without its addresses and seeds."""
    launches, pointers = [], set()

    def on_launch(launch):
        kinds = [kind for kind in signature(launch.kernel).values() if kind != "constexpr"]
        numbers = []
        for kind, slot, value in zip(
            kinds, entry(launch.kernel)[0], launch.parameters, strict=False
        ):
            number = struct.unpack("<Q", value)[0] if slot == "u64" else value.hex()
            if kind.startswith("*") or (slot == "u64" and number > 2**20):
                pointers.add(number)
            else:
                numbers.append(number)
        launches.append([launch.kernel.hash, launch.grid, launch.stream, numbers])

    install(90, on_launch)
    taped.WARM_UP_CALLS = 1
    model = ehat.SupernetForCausalLM(tiny_config("gpt2", hidden_size=32, num_hidden_layers=1))
    layer, size = model.train().blocks()[0], model.sizes_for(None).layers[0]
    x, offsets = torch.zeros(7, 32, requires_grad=True), Offsets([3, 4], "cpu")
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(x, size, Tokens(32, offsets, 7))
    out.backward(grad := torch.zeros_like(out))
    count, tensors = offsets.values[-1], (x, out, grad, offsets.values, layer.ln_1.weight)
    return {
        "rehearsed": launches[: len(launches) // 2],
        "replayed": launches[len(launches) // 2 :],
        "reaches_its_tensors": all(tensor.data_ptr() in pointers for tensor in (*tensors, count)),
    }
