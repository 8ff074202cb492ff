"""A launch plan gives the bits of the op-by-op path, and stands aside for what it cannot do."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import ehat
import ehat_kernels as ek
from ehat.models.families import DECODERS, TEXT_MODELS
from ehat.models.layers.packing import PackedBatch
from ehat_kernels import plans
from ehat_kernels.backends import amx
from ehat_kernels.backends.cpu import INSTRUCTION_SETS
from ehat_kernels.check.compare import poisoned_buffers

from ..support import llamas
from ..support.generators import GENERATORS, padded, randomised, sentences
from ..support.models import tiny_batch, tiny_model
from ..support.plans import op_by_op, ways_of, without_cpp
from ..support.stock import stock_config


@pytest.fixture(autouse=True)
def for_inference():
    with torch.no_grad(), ek.use_backend("cpu"):
        yield


def assert_planned_alike(call, called=0):
    """C++ runs whole stacks, but for the layers that are `called`."""
    with poisoned_buffers():
        got, ways = ways_of(call)
        directly, other_ways = ways_of(lambda: without_cpp(call))
    assert ways.keys() <= {"C++"} and sum(ways.values()) <= called
    assert other_ways.keys() == {"direct"}
    expected = op_by_op(call)
    torch.testing.assert_close([got, directly], [expected, expected], rtol=0, atol=0)


def model_of(family, kind):
    changes = llamas.SIZES | llamas.WINDOWS.get(family, {}) if family in llamas.LLAMAS else {}
    model = randomised(kind(stock_config(family, **{"pad_token_id": 1} | changes)))
    others = model.load_space().sample_distinct(2, seed=0)
    return model, [None, llamas.UNEVEN] if changes else [None, *others]


@pytest.mark.parametrize("family", [name for name in TEXT_MODELS if name != "deberta-v2"])
def test_every_family_scores_alike(family, dtype):
    for kind in ehat.SupernetForSequenceClassification, ehat.SupernetForEmbedding:
        model, subnets = model_of(family, kind)
        model.to(dtype)
        for subnet, lengths in zip(subnets, ([1], [7, 2, 5], [120, 90]), strict=False):
            batch = padded(sentences(lengths), 1)
            assert_planned_alike(lambda: model(*batch, subnet=subnet)[0])  # noqa: B023


def generated(model, subnet, lengths, beams):
    batch, settings = padded(sentences(lengths), 1, "left"), {"num_beams": beams}
    settings |= {"max_new_tokens": 5, "return_dict_in_generate": True}
    return lambda: dict(model.generate(*batch, subnet=subnet, **settings))


@pytest.mark.parametrize("family", DECODERS)
def test_every_family_decodes_alike(family, dtype):
    model, subnets = model_of(family, ehat.SupernetForCausalLM)
    assert_planned_alike(generated(model.to(dtype), subnets[0], [4], 1))
    assert_planned_alike(generated(model, subnets[-1], [5, 1, 3], 3))


@pytest.mark.parametrize("name", ["post-norm", "pre-norm"])
def test_a_translator_decodes_alike(name, dtype):
    """Its encoder's layers are called, since the decoder may attend to several of them."""
    model = GENERATORS[name]().to(dtype)
    for subnet in model.load_space().sample_distinct(3, seed=1):
        assert_planned_alike(generated(model, subnet, [5, 1, 3], 3), called=2)


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_one_plan_serves_any_subnet_length_and_threads(instruction_set, monkeypatch):
    model = tiny_model(ehat.SupernetForTokenClassification, hidden_size=96, intermediate_size=400)
    monkeypatch.setattr(plans.recording, "_plans", recorded := {})
    with ek.use_backend(f"cpu:{instruction_set}"):
        for threads, subnet in enumerate(model.load_space().sample_distinct(4, seed=0), 1):
            torch.set_num_threads(threads)
            ids = torch.randint(30, (5 - threads, 4 * threads))
            assert_planned_alike(lambda: model(ids, subnet=subnet).logits)  # noqa: B023
    assert len(recorded) == 2  # the embedding, and the layer


def test_weights_may_change_between_calls():
    model, batch = tiny_model(), tiny_batch()
    first, (layer, second, _) = model(**batch).logits, model.blocks()
    weight = layer.weights()[-1].matrices[0]
    changes = (
        lambda: weight.mul_(2),
        lambda: setattr(weight, "data", torch.randn(weight.shape[::-1]).T),
        lambda: layer.load_state_dict(copy.deepcopy(second.state_dict()), assign=True),
    )
    for change in changes:
        change()
        assert_planned_alike(lambda: model(**batch).logits)
        assert not torch.equal(first, first := model(**batch).logits)


def shrunk(weight):
    weight.data = weight[:, :-1].clone()


def halved(weight):
    weight.data = weight.half()


def freed(weight):
    weight.untyped_storage().resize_(0)


@pytest.mark.parametrize(
    ("spoil", "error"),
    [(shrunk, "allows 0 to 23"), (halved, "is torch.float16"), (freed, "has no storage")],
)
def test_a_weight_that_no_longer_fits_gets_the_ops_error(spoil, error):
    model, batch = tiny_model(), tiny_batch()
    model(**batch)
    spoil(model.blocks()[1].weights()[-1].matrices[0])
    with pytest.raises((ValueError, TypeError), match=error):
        model(**batch)


def test_decoding_binds_its_plans_once_and_follows_a_weight_that_moves():
    model, _ = model_of("llama", ehat.SupernetForCausalLM)
    weight = model.blocks()[0].weights()[-1].matrices[0]

    def logits():
        decoder = model.start_decoding(torch.tensor([[3, 4]]), None, None, 1, 8).decoder
        for step in range(6):
            if step == 3:
                weight.data = -weight
            yield decoder.step([5], [0], [0])
        weight.data = -weight

    with mock.patch.object(plans.Chain, "of", wraps=plans.Chain.of) as bound:
        assert_planned_alike(lambda: [*logits()])
    assert bound.call_count == 2  # the prompt's, and the steps'


@pytest.mark.parametrize(
    "odd",
    [
        lambda x: x.double(),
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: x.int(),
        lambda x: x.to("meta"),
        lambda x: x.to_sparse(),
        lambda x: x.to_mkldnn(),
        lambda x: x[None, None],
        lambda x: x[:0],
        lambda x: FakeTensorMode().from_tensor(x),
        lambda x: TwoTensor(x, x.clone()),
    ],
)
def test_a_chain_takes_any_view_and_refuses_what_it_cannot_read(odd):
    x, view = torch.randn(3, 4), torch.randn(9, 7)[1::2, 2:5].T

    def added(operand):
        launch = plans.bind(lambda steps, x, more: steps.add(x, *more, rows=3, width=4), [operand])
        return plans.Chain(plans.kernels_for(x), [launch])(x)

    assert torch.equal(added(view), x + view)
    assert added(odd(x)) is None


@pytest.mark.parametrize("kind", [ek.SlicedEmbedding, ek.SlicedLayerNorm])
def test_the_embeddings_modules_are_called_only_where_somebody_could_tell(kind):
    model, batch = tiny_model(), tiny_batch()
    before = model(**batch).logits
    with mock.patch.object(kind, "forward", side_effect=AssertionError):
        assert torch.equal(model(**batch).logits, before)
    for module in (part for part in model.modules() if type(part) is kind):
        with module.register_forward_hook(lambda _, __, out: out.flip(-1)):
            assert not torch.equal(model(**batch).logits, before)


@pytest.mark.parametrize("name", ["input_ids", "token_type_ids", "position_ids"])
@pytest.mark.parametrize("wrong", [-1, 10**6])
def test_an_id_out_of_range_gets_the_ops_error(name, wrong):
    batch = {"input_ids": torch.tensor([[2]]), name: torch.tensor([[wrong]])}
    with pytest.raises(IndexError, match=str(wrong)):
        tiny_model()(**batch)


@pytest.mark.parametrize("read", ["first", "last", "all"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (3, 4), (0, 2)])
def test_a_batch_without_padding_is_packed_as_any_other(read, shape):
    def packed():
        batch = PackedBatch(torch.ones(shape), read, 8, 16, torch.device("cpu"))
        rows, chosen = batch.read_rows(torch.empty(0)), batch.selection
        packings = [(x.starts, x.rows, x.key_mask) for x in (batch.packing, rows.packing)]
        return batch.places, rows.places, packings, chosen and (chosen.numbers, chosen.in_use)

    def generally(batch, read, home):
        batch._drop_padding(read, False, home)

    with mock.patch.object(PackedBatch, "_keep_all", generally):
        expected = packed()
    torch.testing.assert_close(packed(), expected)


def test_layers_are_called_where_somebody_could_tell():
    model, batch = tiny_model(), tiny_batch()

    def called(**options):
        return sum(ways_of(lambda: model(**batch, **options))[1].values())

    assert (called(), called(output_hidden_states=True)) == (0, 3)
    for context in (
        lambda: torch.autocast("cpu"),
        lambda: ek.use_backend("library"),
        lambda: model.blocks()[1].register_forward_hook(lambda *_: None),
        lambda: torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: None),
    ):
        with context():
            assert called() == 3
    model.train()  # which drops out
    assert called() == 3


@pytest.mark.skipif(not amx.has_amx(), reason="the processor has no AMX")
def test_auto_leaves_to_amx_what_the_ops_would():
    with ek.use_backend("auto"):
        for rows in amx.AMX_ROWS - 1, amx.AMX_ROWS:
            kernels = plans.kernels_for(torch.empty(rows, 8, dtype=torch.bfloat16))
            assert (kernels is None) == (rows == amx.AMX_ROWS)


def test_threads_share_a_plan():
    model, batches = tiny_model(), [tiny_batch(seed=seed) for seed in range(40)]
    answer = torch.no_grad()(lambda batch: model(**batch).logits)
    with ThreadPoolExecutor(4) as pool:
        got = [*pool.map(answer, batches)]
    torch.testing.assert_close(got, op_by_op(lambda: [*map(answer, batches)]), rtol=0, atol=0)
