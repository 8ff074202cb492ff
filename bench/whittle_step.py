"""Times whittle on the work of `test_llama.py`. Its pins rule out eHAT's environment, so in one of
its own: python bench/whittle_step.py FILE, for what `python -m bench.test_llama` prints."""

import json
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from litgpt import Config
from whittle.models.gpt import GPT

config = Config.from_name("SmolLM2-135M")
config.fix_head_size = True
model = GPT(config)
model.lm_head.weight = model.transformer.wte.weight
optimizer, times = torch.optim.AdamW(model.parameters(), 2e-5, fused=True), []
for subnet in json.loads(Path(sys.argv[1]).read_bytes()):
    ids, start = torch.randint(config.vocab_size, (4, 512)), time.perf_counter()
    model.set_sub_network(
        sub_network_n_embd=subnet["hidden_size"],
        sub_network_intermediate_size=subnet["ffn_sizes"],
        sub_network_num_heads=subnet["num_heads"],
        sub_network_query_groups=subnet["key_heads"],
        sub_network_head_size=config.head_size,
        sub_network_n_layers=len(subnet["num_heads"]),
    )
    F.cross_entropy(model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
    times.append(time.perf_counter() - start)
print(f"{1e3 * statistics.mean(times[1:]):.0f} ms a step")
