"""eHAT's side: one sorted supernet, from which each size is cut, refitted or trained."""

import copy
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

import ehat
from ehat.pruning.curvature import token_weights
from ehat.pruning.refitting import refitted
from ehat.pruning.sorting import sort_model

from . import setup
from .setup import Shape, Texts

_REFIT_BLOCKS = 32


def subnet_of(model: ehat.SupernetForCausalLM, shape: Shape) -> ehat.Subnet:
    lists = [shape.groups * shape.per_group], [shape.ffn], [model.config.head_dim]
    layers = sorted(model.config.ehat_layer_order[: shape.depth])
    keys = [shape.groups] * shape.depth
    subnet = ehat.Subnet(shape.hidden, *(sizes * shape.depth for sizes in lists), layers, keys)
    assert model.count_parameters(subnet) == shape.parameters()
    return subnet


def trainer_for(
    source: ehat.SupernetForCausalLM,
    subnets: list[ehat.Subnet],
    texts: Texts,
    steps: int,
    folder: Path,
) -> ehat.Trainer:
    config = ehat.TrainingConfig(
        output_dir=str(folder),
        overwrite=True,
        max_steps=steps,
        eval_steps=steps,
        max_seq_length=setup.LENGTH,
        per_gpu_train_batch_size=1,
        learning_rate=setup.LEARNING_RATE,
        warmup_ratio=setup.WARMUP,
        adam_epsilon=1e-8,
        max_grad_norm=1.0,
        distill_weight=1.0,
        distill_hidden_weight=0.0,
    )
    data = ([{"input_ids": ids[0].tolist()} for ids in part] for part in texts[:2])
    space = ehat.SearchSpace.of(subnets)
    return ehat.Trainer(copy.deepcopy(source), config, *data, space=space, teacher=source)


def run(texts: Texts, minutes: float, folder: Path) -> Iterator[dict[str, object]]:
    batches = [
        {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
        for ids in texts.train[: setup.CALIBRATION]
    ]
    if not (folder / "sorted").exists():
        model = ehat.SupernetForCausalLM.from_pretrained(setup.MODEL, dtype=torch.float32)
        sort_model(model, batches)
        model.save_pretrained(folder / "sorted")
    source = ehat.SupernetForCausalLM.from_pretrained(folder / "sorted")

    def cut(model: ehat.SupernetForCausalLM, shape: Shape | None) -> partial:
        return partial(model, subnet=shape and subnet_of(model, shape), output_logits=False)

    shapes, paces = {}, []
    for share in setup.SHARES:
        shapes[share] = shape = min(
            setup.candidates(share),
            key=lambda shape: setup.perplexity(cut(source, shape), texts.held_out),
        )
        trial = trainer_for(source, [subnet_of(source, shape)], texts, 1, folder / "run")
        paces.append(setup.seconds_per_step(partial(trial._updates.make, 0)))
        print(share, shape, f"{paces[-1]:.2f} s for each update", flush=True)
    del trial
    weights = token_weights(source, batches[:_REFIT_BLOCKS])
    for share, shape in shapes.items():
        row = {"share": share, "shape": shape}
        yield row | {"method": "eHAT", **setup.scores(cut(source, shape), texts)}
        (model,) = refitted(source, [subnet_of(source, shape)], batches[:_REFIT_BLOCKS], weights)
        yield row | {"method": "eHAT, refitted", **setup.scores(cut(model, None), texts)}

    steps, subnets = (
        round(60 * minutes / fmean(paces)),
        [subnet_of(source, s) for s in shapes.values()],
    )
    (trainer := trainer_for(source, subnets, texts, max(steps, 1), folder / "run")).train()
    for share, shape in shapes.items():
        row = {"share": share, "shape": shape, "method": "eHAT, trained", "updates": steps}
        yield row | setup.scores(cut(trainer.model.eval(), shape), texts)
