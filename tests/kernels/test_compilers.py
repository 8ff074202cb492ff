"""The ops under `torch.compile(fullgraph=True)` and `torch.export`."""

import io
from functools import partial

import pytest
import torch
from torch.export import Dim
from torch.utils._python_dispatch import TorchDispatchMode

import ehat_kernels as ek
from ehat_kernels.check.compare import outputs_and_grads
from examples import swap_modules

from ..support.backends import HAS_GPU, TRITON, Backend

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
DEVICE = "cuda" if HAS_GPU else "cpu"
PARTS = "linear norm attention embedding dropout rotary gate cross_entropy"


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def calls(device):
    """Each takes x [2, 5, 8], w [12, 12] and b [12]."""
    on = partial(torch.tensor, device=device)
    ids, offsets, lengths = on([[3, 0, 3, 11, 2]] * 2), on([0, 6, 9]), ek.Offsets([6, 4], device)
    size, rate, cos_sin = ek.Size(on(4, dtype=torch.int32), 8, 4), on(0.2), on([[0.6, 0.8]] * 10)
    return {
        "linear": lambda x, w, b: ek.sliced_linear(x, w, b, 7, activation="gelu"),
        "a size": lambda x, w, b: ek.sliced_linear(x, w, None, size)[..., :4],
        "qkv": lambda x, w, b: ek.sliced_qkv(x, [w, w.T, w], None, 6),
        "norm": lambda x, w, b: ek.sliced_layer_norm(x, b, w[0], residual=x * x, dropout=0.1),
        "rms": lambda x, w, b: ek.sliced_rms_norm(x, b, full_width=12),
        "embedding": lambda x, w, b: ek.sliced_embedding(ids, w, 5, padding_idx=0),
        "dropout": lambda x, w, b: ek.dropout(x, rate),
        "rotary": lambda x, w, b: ek.rotary(x.flatten(0, 1), cos_sin),
        "biased": lambda x, w, b: ek.attention(x, x * x, x, 2, bias=w[:5, :5], key_mask=ids != 0),
        "packed": lambda x, w, b: ek.attention(
            *[x.flatten(0, 1)] * 3, 2, offsets=offsets, relative_bias=w[:2, :3], dropout=0.1
        ),
        "heads": lambda x, w, b: ek.sliced_multi_head_attention(
            x.flatten(0, 1), [w] * 4, [b] * 4, 2, offsets=offsets, causal=True
        ),
        "ffn": lambda x, w, b: ek.sliced_feed_forward(
            x, [w, w.T], [b, b], 9, add_norm=ek.AddNorm(b, None, dropout=0.1)
        ),
        "gated": lambda x, w, b: ek.sliced_gated_feed_forward(
            x, [w, w.T, w], None, 9, pre_norm=ek.PreNorm(b)
        ),
        "grouped": lambda x, w, b: ek.sliced_rotary_attention(
            x.flatten(0, 1), [w] * 4, None, 4, 2, turns=cos_sin, offsets=lengths, causal=True
        ),
        "loss": lambda x, w, b: ek.sliced_cross_entropy(x, w, b, ids, label_smoothing=0.1),
        "distilled": lambda x, w, b: ek.sliced_cross_entropy(
            x, w, None, ids, teacher=ek.Teacher(x * x, w.T, share=0.5, temperature=2.0)
        ),
    }


def inputs_on(device):
    shapes = {"x": (2, 5, 8), "w": (12, 12), "b": (12,)}
    return {name: 0.5 * torch.randn(shape, device=device) for name, shape in shapes.items()}


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | options)


@pytest.mark.parametrize("name", calls("cpu"))
def test_a_compiled_op_gives_the_eager_result(name):
    call, inputs = calls("cpu")[name], inputs_on("cpu")
    got, expected = (outputs_and_grads(op, inputs, "auto") for op in (compiled(call), call))
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("backend", [TRITON, Backend("library", DEVICE), Backend("torch", DEVICE)])
def test_other_back_ends_under_autocast(backend):
    ops = calls(backend.device)

    def call(x, w, b):
        return ops["loss"](ops["biased"](ops["gated"](x, w, b), w, b).float(), w, b)

    inputs, whole = inputs_on(backend.device), compiled(call, fullgraph=backend.name != "torch")
    got, expected = (
        outputs_and_grads(op, inputs, backend.name, torch.float16) for op in (whole, call)
    )
    torch.testing.assert_close(got, expected, atol=2e-3, rtol=2e-3)  # two of fp16's last places


class Noting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "ehat":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


def test_every_operator_passes_opcheck(monkeypatch):
    ops, inputs = calls(DEVICE), {name: x.requires_grad_() for name, x in inputs_on(DEVICE).items()}
    with monkeypatch.context() as patch, Noting() as noted:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        for name in (
            "linear",
            "norm",
            "biased",
            "embedding",
            "dropout",
            "rotary",
            "gated",
            "distilled",
        ):
            ops[name](**inputs).sum().backward()
    first = dict(reversed(noted.calls))
    names = {name + end for name in PARTS.split() for end in ("", "_backward")}
    assert {op._opname for op in first} == names == set(torch.ops.ehat)
    for op, args in first.items():
        is_forward = not op._opname.endswith("_backward")  # which has no derivative of its own

        def leaf(x, is_forward=is_forward):
            return x.detach().requires_grad_(x.requires_grad and is_forward)

        torch.library.opcheck(op, torch.utils._pytree.tree_map_only(torch.Tensor, leaf, args))


def results(model, call, *inputs):
    torch.manual_seed(0)
    logits = call(*inputs)
    return logits, torch.autograd.grad(logits.square().sum(), [*model.parameters()])


def swapped():
    model = swap_modules.Supernet(*swap_modules.SWAPPED)
    del model.layers[1:]
    return model


def test_the_guides_model_is_one_graph_for_many_subnets():
    whole, stance = compiled(model := swapped(), dynamic=True), "default"
    for shape, *subnet in ((3, 7), 48, 4, 96), ((5, 9), 64, 8, 40), ((4, 6), 30, 3, 72):
        inputs = torch.randint(1000, shape), *subnet
        with torch.compiler.set_stance(stance):
            got, stance = results(model, whole, *inputs), "fail_on_recompile"
        torch.testing.assert_close(got, results(model, model, *inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_that_was_exported_to_be_served_takes_other_shapes_and_can_learn(strict):
    model, subnet, file = swapped().eval(), (48, 4, 96), io.BytesIO()
    shapes = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, None, None, None
    with torch.no_grad():
        example = torch.randint(1000, (3, 7)), *subnet
        program = torch.export.export(model, example, dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file)
    loaded, inputs = torch.export.load(file).module(), (torch.randint(1000, (5, 11)), *subnet)
    (got, grads), (expected, wanted) = (
        results(module, module, *inputs) for module in (loaded, model)
    )
    names = ([name for name, _ in module.named_parameters()] for module in (loaded, model))
    by_name = (dict(zip(*pair, strict=True)) for pair in zip(names, (grads, wanted), strict=True))
    torch.testing.assert_close((got, next(by_name)), (expected, next(by_name)))


def test_bad_input_is_still_refused():
    table = torch.randn(4, 3)
    with pytest.raises(IndexError, match="id 4 is out of range"):
        compiled(ek.sliced_embedding)(torch.tensor([1, 4]), table)
    with pytest.raises(ValueError, match="out_features is 9"):
        compiled(ek.sliced_linear, fullgraph=False)(table, table, None, 9)
