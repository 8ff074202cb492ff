import itertools
import warnings
from collections import Counter

import pytest
import torch

import ehat
import ehat_kernels as ek
from ehat import InputError
from ehat_kernels.check.compare import poisoned_buffers

from ..support.backends import HAS_GPU, needs_triton
from ..support.generators import (
    GENERATORS,
    GPT_SUBNETS,
    padded,
    sentences,
    tiny_gpt,
)
from ..support.gpu import DEVICE, gpu

PROMPTS = sentences([5, 1, 3])


def translates(model):
    return model.is_encoder_decoder


def subnets_of(model):
    return model.load_space().sample_distinct(3, seed=1) if translates(model) else GPT_SUBNETS


def uncached_scores(model, subnet, prompt, tokens):
    """The log-probabilities before each token, from one forward pass without a cache."""
    rows = [prompt, [2, *tokens[:-1]]] if translates(model) else [prompt + tokens[:-1]]
    ids, *previous = (torch.tensor([row], device=model.device) for row in rows)
    with ek.use_backend("torch"):
        logits = model(ids, None, *previous, subnet=subnet).logits
    return logits[0, -len(tokens) :].log_softmax(1).cpu()


def generated(model, prompts, side="left", **settings):
    """Each result's new tokens, and their scores."""
    inputs = padded(prompts, 1, side, model.device)
    out = model.generate(*inputs, return_dict_in_generate=True, **settings)
    new = out.sequences[:, -out.token_scores.size(1) :].tolist()
    rows = zip(new, out.token_scores.cpu(), out.lengths, strict=True)
    return [(tokens[:length], scores[:length]) for tokens, scores, length in rows]


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize("beams", [1, 3])
def test_cached_and_uncached_decoding_agree(family, name, beams):
    model = GENERATORS[name]().to(family.device)
    for subnet in subnets_of(model)[-1 if family.is_interpreted else 0 :]:
        settings = {"num_beams": beams, "max_new_tokens": 3 if family.is_interpreted else 8}
        with poisoned_buffers():
            results = generated(model, PROMPTS, subnet=subnet, **settings)
        for prompt, (tokens, scores) in zip(PROMPTS, results, strict=True):
            expected = uncached_scores(model, subnet, prompt, tokens)
            torch.testing.assert_close(scores, expected[range(len(tokens)), tokens])
            if beams == 1 and not translates(model):
                assert tokens == expected.argmax(1).tolist()


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize("beams", [1, 4])
def test_a_result_depends_on_neither_its_batch_nor_the_side_of_the_padding(name, beams):
    model, prompts = GENERATORS[name](), sentences([5, 1, 12, 3, 9, 2])
    common = generated(model, prompts[:1], max_new_tokens=3)[0][0][1]
    settings = {"num_beams": beams, "max_new_tokens": 10, "eos_token_id": common}
    alone = [generated(model, [prompt], **settings)[0][0] for prompt in prompts]
    assert len(set(map(len, alone))) > 1
    for side in "left", "right":
        assert [tokens for tokens, _ in generated(model, prompts, side, **settings)] == alone


def test_enough_beams_find_the_best_sequences():
    model = tiny_gpt(vocab_size=4, eos_token_id=None)

    def total(tokens):
        return uncached_scores(model, None, [1, 2], tokens)[range(3), tokens].sum()

    ranked = sorted(map(list, itertools.product(range(4), repeat=3)), key=total, reverse=True)
    results = generated(model, [[1, 2]], num_beams=20, num_return_sequences=5, max_new_tokens=3)
    assert [tokens for tokens, _ in results] == ranked[:5]


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.5, "top_k": 4}, {"top_p": 0.5}])
def test_samples_follow_the_model_s_distribution(settings):
    model = tiny_gpt()
    logits = uncached_scores(model, None, [5], [0])[0].detach() / settings.get("temperature", 1)
    probabilities, order = logits.softmax(0).sort(descending=True)
    count = settings.get(
        "top_k", int((probabilities.cumsum(0) < settings.get("top_p", 2)).sum()) + 1
    )
    kept = probabilities[:count] / probabilities[:count].sum()
    drawn = model.generate(torch.full((4000, 1), 5), do_sample=True, max_new_tokens=1, **settings)
    shares = {token: n / 4000 for token, n in Counter(drawn[:, 1].tolist()).items()}
    assert shares.keys() <= set(order[:count].tolist())
    assert [shares.get(token, 0) for token in order[:count].tolist()] == pytest.approx(
        kept.tolist(), abs=0.03
    )


def test_each_prompt_stops_at_the_last_position():
    results = generated(tiny_gpt(eos_token_id=None), sentences([14, 3]), max_new_tokens=10**9)
    assert [len(tokens) for tokens, _ in results] == [2, 13]


@pytest.mark.parametrize("name", GENERATORS)
def test_decoding_under_autocast_and_in_training_mode(name):
    model = GENERATORS[name]()
    expected = generated(model, PROMPTS, max_new_tokens=2)
    model.config.dropout = model.config.resid_pdrop = model.config.resid_dropout = 0.5
    with torch.autocast("cpu", torch.bfloat16):
        results = generated(model.train(), PROMPTS, max_new_tokens=2)
    for (_, ours), (_, exact) in zip(results, expected, strict=True):
        assert abs(ours[0] - exact[0]) < 0.05


@pytest.mark.parametrize(
    ("lengths", "settings", "message"),
    [
        ([16], {}, "a prompt is 16 tokens long, but 1 to 15 fit"),
        ([3], {"do_sample": True, "num_beams": 2}, "do_sample takes 1 beam"),
        ([3], {"top_k": 5}, "no effect without do_sample"),
        ([3], {"num_return_sequences": 2}, "must be at most num_beams"),
    ],
)
def test_bad_requests(lengths, settings, message):
    with pytest.raises(InputError, match=message):
        generated(tiny_gpt(), sentences(lengths), **settings)


def on_the_gpu(test):
    test = needs_triton(pytest.mark.replay(test))
    return pytest.mark.gpu(test) if HAS_GPU else test


def assert_generates_rightly(model, prompts, **settings):
    with ek.use_backend("torch"):
        expected = generated(model, prompts, **settings)
    torch.testing.assert_close(generated(model, prompts, **settings), expected)


@on_the_gpu
@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("name", GENERATORS)
def test_steps_replay_one_graph_and_so_does_the_next_call(name, backend):
    """One sentence ends early, so that the rows are moved under the graph."""
    model, prompts = GENERATORS[name]().to(DEVICE), sentences([14, 2])
    settings = {"subnet": subnets_of(model)[1], "num_beams": 2, "max_new_tokens": 4}
    with ek.use_backend("torch"):
        if translates(model):
            settings["eos_token_id"] = generated(model, prompts, **settings)[0][0][1]
    with gpu() as card, ek.use_backend(backend):
        assert_generates_rightly(model, prompts, **settings)
        replays = card.replays
        next(model.parameters()).data.mul_(1.5)
        assert_generates_rightly(model, sentences([3, 5], seed=1), **settings)
    assert card.captures == card.warm_ups == 1
    assert card.replays > replays > 0


@on_the_gpu
def test_a_graph_serves_only_its_subnet_rows_and_weights():
    model, short = tiny_gpt(eos_token_id=None).to(DEVICE), {"max_new_tokens": 3}
    calls = [(1, 1), (1, 2), (2, 1), (1, 1)]
    with gpu() as card:
        for subnet, count in calls:
            assert_generates_rightly(model, PROMPTS[:count], subnet=GPT_SUBNETS[subnet], **short)
        assert card.captures == 3
        norm = model.transformer.ln_f
        norm.weight = torch.nn.Parameter(norm.weight * 2)
        assert_generates_rightly(model, PROMPTS[:1], subnet=GPT_SUBNETS[1], **short)
    assert card.captures == 4


@on_the_gpu
@pytest.mark.parametrize("name", ["gpt2", "post-norm"])
def test_a_graph_s_16_bit_weights_follow_the_model_s(name):
    model, settings = GENERATORS[name]().to(DEVICE), {"num_beams": 5, "max_new_tokens": 3}
    with gpu() as card, torch.autocast(DEVICE, torch.float16):
        generated(model, PROMPTS[:1], **settings)
        for parameter in model.parameters():
            parameter.data.neg_()
        ((tokens, scores),) = generated(model, PROMPTS[:1], **settings)
    exact = uncached_scores(model, None, PROMPTS[0], tokens)[range(len(tokens)), tokens]
    torch.testing.assert_close(scores, exact, atol=0.02, rtol=0)
    assert card.captures == 1


@on_the_gpu
def test_a_model_on_the_second_device():
    """The simulated card is always the second."""
    if HAS_GPU and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    model = tiny_gpt(eos_token_id=None).to("cuda:1" if HAS_GPU else "cpu")
    with gpu() as card, warnings.catch_warnings(action="error", category=UserWarning):
        assert_generates_rightly(model, PROMPTS, subnet=GPT_SUBNETS[1], max_new_tokens=4)
    assert card.replays == 2


@on_the_gpu
def test_decoding_goes_on_after_a_failed_capture(monkeypatch):
    def capture_end(*_):
        raise RuntimeError("operation failed due to a previous error during capture")

    model = tiny_gpt(eos_token_id=None).to(DEVICE)
    with gpu() as card, pytest.warns(UserWarning, match="without CUDA graphs") as said:
        monkeypatch.setattr("ehat.graphs.without_collecting", capture_end)
        for _ in range(2):
            assert_generates_rightly(model, PROMPTS, subnet=GPT_SUBNETS[1], max_new_tokens=4)
    assert len(said) == card.captures == 1


@on_the_gpu
def test_the_profiler_times_only_replays(monkeypatch):
    from ehat.latency import timing
    from ehat.latency.profiler import Profiler
    from ehat.latency.settings import TimingOptions

    captures, clock = [], timing._milliseconds
    monkeypatch.setattr(timing, "WARM_UPS", 1)
    monkeypatch.setattr(
        timing, "_milliseconds", lambda *call: captures.append(card.captures) or clock(*call)
    )
    subnet = ehat.Subnet(8, [1], [4])
    settings = TimingOptions(runtime="ehat", new_tokens=2, repeats=1)
    with gpu() as card:
        Profiler(tiny_gpt(), subnet, settings, 2, HAS_GPU).time([subnet])
    assert captures == [0, 1, 1, *[2] * (len(captures) - 3)]
    assert card.captures == 2 < card.replays
