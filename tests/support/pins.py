"""What each family and head is made of and computes from a seed, to hold against tests/stored."""

import hashlib
from functools import partial

import torch

import ehat
from ehat.models.families import DECODERS
from ehat.models.hat.config import hat_config

from .generators import HAT_SETTINGS, PRE_NORM, randomised
from .stock import stock_config

SUBNET = ehat.Subnet(12, [1], [7], head_sizes=[8], layers=[1])
IDS = torch.tensor([[5, 9, 6, 7, 8, 11, 2], [12, 4, 2, 1, 1, 1, 1]])
LABELS = {
    "SequenceClassification": {"labels": torch.tensor([1, 0])},
    "ClassificationAndRegression": {"labels": torch.tensor([[1, 0.5], [0, 2]])},
    "QuestionAnswering": dict.fromkeys(("start_positions", "end_positions"), torch.tensor([3, 1])),
}


def _stack(family, head):
    return getattr(ehat, f"SupernetFor{head}")(stock_config(family))


def _hat(changes):
    rates = {"dropout": 0.1, "attention_dropout": 0.1}
    return ehat.SupernetForTranslation(hat_config(HAT_SETTINGS | rates | changes, 30, None, ""))


MAKERS = {
    f"{family} {head}": partial(_stack, family, head)
    for family in ("bert", "roberta", "distilbert", "mpnet", "gpt2", "gpt_neo", "bloom")
    for head in (*LABELS, "CausalLM" if family in DECODERS else "MaskedLM")
} | {
    "hat post-norm": partial(_hat, {"activation_dropout": 0.1}),
    "hat pre-norm": partial(_hat, PRE_NORM | {"share_all_embeddings": True}),
    "hat narrow": partial(_hat, {"decoder-embed-dim": 12, "decoder-embed-choice": [12]}),
}


def _mixed(tensors):
    """One number that depends on every value and its place."""
    values = torch.cat([x.detach().flatten().double() for x in tensors])
    return float(values.where(values > -1e20, 0) @ torch.arange(len(values)).double().cos())


def pins_of(name):
    torch.manual_seed(0)
    model = MAKERS[name]()
    names = repr([(key, list(x.shape)) for key, x in model.named_parameters()])
    exact = {"names": hashlib.blake2b(names.encode(), digest_size=6).hexdigest()}
    close = {"weights": _mixed(model.parameters())}
    subnet = SUBNET
    if name.startswith("hat"):
        sizes = model.load_space().smallest.to_dict() | {"attended_layers": [2]}
        subnet = ehat.TranslationSubnet(**sizes)
    exact["counts"] = [
        count
        for chosen in (None, subnet)
        for flag in (False, True)
        for count in (model.count_parameters(chosen, flag), model.count_flops(chosen, 7, flag))
    ]
    batch = {"input_ids": IDS, "attention_mask": IDS != 1, "subnet": subnet}
    labels = LABELS.get(name.split()[1], {"labels": IDS})
    outputs = randomised(model)(**batch, **labels)
    close["logits"] = _mixed(x for key, x in outputs.items() if key.endswith("logits"))
    close["extracted"] = _mixed(model.get_active_subnet(subnet).parameters())
    if isinstance(model, ehat.SupernetForCausalLM | ehat.SupernetForTranslation):
        exact["generated"] = model.generate(**batch, num_beams=2, max_new_tokens=6).tolist()
    torch.manual_seed(1)
    model.train()(**batch, **labels).loss.backward()
    close["gradients with dropout"] = _mixed(
        p.grad for p in model.parameters() if p.grad is not None
    )
    return {"exact": exact, "close": close}
