"""The outputs of HAT's own code, and its published counts."""

import json

import pytest
import torch

import ehat
from ehat.spaces.subnet_files import parse_subnet


@pytest.fixture(params=["hat-shared", "hat-separate"])
def golden(request, shared, backend):
    folder = shared(f"golden/{request.param}")
    model = ehat.SupernetForTranslation.from_hat_checkpoint(folder / "checkpoint.pt")
    return model.to(backend.device), json.loads((folder / "cases.json").read_text())


@pytest.mark.parametrize("number", range(4))
def test_logits_losses_and_gradients(backend, golden, number):
    model, stored = golden
    case = stored["cases"][number]
    batch = {k: backend.tensor(v) for k, v in stored["batch"].items()}
    out = model(
        input_ids=batch["src_tokens"],
        attention_mask=batch["src_tokens"] != 1,
        decoder_input_ids=batch["prev_output_tokens"],
        labels=batch["target"],
        subnet=parse_subnet(case["subnet"], ""),
    )
    (loss := out.loss * batch["ntokens"]).backward()

    logits = out.logits[batch["target"] != 1]
    torch.testing.assert_close(logits, backend.tensor(case["logits"]), rtol=0, atol=1e-4)
    sums = loss.item(), (out.nll * batch["ntokens"]).item()
    assert sums == pytest.approx((case["loss"], case["nll"]), rel=1e-5)
    assert case["grad_norms"].keys() == dict(model.named_parameters()).keys()
    for name, expected in case["grad_norms"].items():
        grad = model.get_parameter(name).grad
        norm = 0.0 if grad is None else grad.norm().item()
        assert abs(norm - expected) <= 1e-4 * expected + 1e-6, name


@pytest.mark.parametrize("number", range(4))
def test_beam_hypotheses(backend, golden, number):
    model, stored = golden
    case, settings = stored["cases"][number], stored["beam_settings"]
    sources, expected = backend.tensor(stored["batch"]["src_tokens"]), case["beam"]
    if backend.is_interpreted:  # a second for each step and sentence
        sources, expected = sources[number : number + 1], expected[number : number + 1]
    out = model.generate(
        sources,
        subnet=parse_subnet(case["subnet"], ""),
        num_beams=settings["beam"],
        num_return_sequences=settings["beam"],
        length_penalty=settings["lenpen"],
        max_new_tokens=settings["max_len_b"] + 1,
        return_dict_in_generate=True,
    )
    for row, hypothesis in enumerate(beam for sentence in expected for beam in sentence):
        length = out.lengths[row]
        assert out.sequences[row, 1 : 1 + length].tolist() == hypothesis["tokens"]
        scores = [out.sequences_scores[row].item(), *out.token_scores[row, :length].tolist()]
        assert scores == pytest.approx(
            [hypothesis["score"], *hypothesis["positional_scores"]], abs=1e-4
        )


def test_every_published_count(shared):
    published = json.loads(shared("data/hat/published_subnets.json").read_text())
    config = shared("data/hat/configs/wmt14.en-de/supertransformer/space0.yml")
    with torch.device("meta"):
        model = ehat.SupernetForTranslation.from_hat_config(config, vocab_size=32768)
    assert model.load_space() == ehat.SearchSpace.load(config)
    assert model.load_space().size == 417_846_678_672_384
    assert len(published) == 29
    for entry in published:
        subnet = parse_subnet(entry["subnet"], entry["name"])
        parameters = model.count_parameters(subnet, embeddings=False) / 1e6
        flops = model.count_flops(subnet, length=entry["tokens"]) / 1e9
        assert (round(parameters, 2), round(flops, 2)) == (
            entry["params_millions"],
            entry["gflops"],
        )
