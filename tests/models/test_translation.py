import argparse
import os
import sys
import types

import pytest
import torch

import ehat
from ehat import InputError, SubnetError

from ..support.generators import HAT_SETTINGS, PRE_NORM, padded, sentences, tiny_translator

SOURCES, TARGETS = sentences([7, 2, 5]), sentences([3, 6, 4], seed=1)
VARIANTS = [
    {},
    {"share_all_embeddings": True, **PRE_NORM},
    {"share_decoder_input_output_embed": True, "decoder-embed-dim": 28, "activation_fn": "gelu"},
]


def batch(source_side="left", target_side="right", device="cpu"):
    ids, mask = padded(SOURCES, 1, source_side, device)
    labels, _ = padded(TARGETS, -100, target_side, device)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def test_padding_may_be_on_either_side_and_the_decoder_s_input_is_implied():
    model = tiny_translator()
    subnet = model.load_space().largest
    previous, _ = padded([[2, *target[:-1]] for target in TARGETS], 1)
    expected = model(**batch(), decoder_input_ids=previous, subnet=subnet).loss
    for sides in ("right", "right"), ("left", "left"):
        torch.testing.assert_close(model(**batch(*sides), subnet=subnet).loss, expected)


@pytest.mark.parametrize("changes", VARIANTS)
def test_extracted_subnets(tmp_path, changes):
    model = tiny_translator(**changes)
    for subnet in model.load_space().sample_distinct(4, seed=0):
        model.get_active_subnet(subnet).save_pretrained(tmp_path)
        small = ehat.SupernetForTranslation.from_pretrained(tmp_path)
        torch.testing.assert_close(small(**batch()).logits, model(**batch(), subnet=subnet).logits)
        assert sum(p.numel() for p in small.parameters()) == model.count_parameters(subnet)


def test_a_pre_norm_model_is_torch_s_transformer():
    """The golden models are all post-norm."""
    model, inputs = tiny_translator(**PRE_NORM, **{"qkv-dim": 24}), batch()
    plain = torch.nn.Transformer(24, 4, 2, 2, 40, 0.0, batch_first=True, norm_first=True)
    weights = {}
    for name, weight in model.state_dict().items():
        last = "norm3" if name.startswith("decoder") else "norm2"
        renames = {"self_attn_layer_norm": "norm1", "encoder_attn_layer_norm": "norm2"}
        renames |= {"final_layer_norm": last, "layer_norm": "norm", "fc": "linear"}
        for old, new in (renames | {"encoder_attn": "multihead_attn"}).items():
            name = name.replace(old, new)
        weights[name] = weight
    assert not plain.load_state_dict(weights, strict=False).missing_keys

    def embedded(side, ids):
        angles = torch.arange(2, len(ids) + 2)[:, None] * 10000 ** (-torch.arange(12) / 11)
        waves = torch.cat([angles.sin(), angles.cos()], 1)
        return weights[f"{side}.embed_tokens.weight"][ids] * 24**0.5 + waves

    for row, source, target in zip(model(**inputs).logits, SOURCES, TARGETS, strict=True):
        causal = plain.generate_square_subsequent_mask(len(target))
        x = plain(embedded("encoder", source), embedded("decoder", [2, *target[:-1]]), None, causal)
        torch.testing.assert_close(row[: len(target)], x @ weights["decoder.embed_out"].T)


def test_inactive_weights_are_never_read(family):
    model = tiny_translator(share_all_embeddings=True).to(family.device)
    subnet, inputs = model.load_space().smallest, batch(device=family.device)
    (expected := model(**inputs, subnet=subnet).loss).backward()
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2:
            parameter.data[:, {"out_proj": 16, "fc2": 8}.get(name.split(".")[-2], 12) :] = torch.nan
    assert torch.equal(model(**inputs, subnet=subnet).loss, expected)


def test_dropout_shrinks_with_the_width_and_needs_training_mode():
    model = tiny_translator(dropout=0.3, attention_dropout=0.1, activation_dropout=0.2).train()
    sizes = model.sizes_for(model.load_space().smallest).decoder
    layer = sizes.layers[0]
    rates = sizes.embedding_dropout, layer.attention_dropout, layer.activation_dropout
    assert rates == pytest.approx((0.15, 0.1, 0.1))
    assert model(**batch()).loss != model(**batch()).loss
    assert model.eval()(**batch()).loss == model(**batch()).loss


def test_new_weights_are_drawn_as_hat_draws_them(shared):
    config = shared("data/hat/configs/iwslt14.de-en/supertransformer/space1.yml")
    model = ehat.SupernetForTranslation.from_hat_config(config, vocab_size=99)
    table, layer = model.encoder.embed_tokens.weight, model.decoder.layers[0]
    assert table[2:].std().item() == pytest.approx(640**-0.5, rel=0.02) and not table[1].any()
    stacked = layer.encoder_attn.in_proj_weight
    assert stacked.max().item() == pytest.approx((6 / (3 * 512 + 640)) ** 0.5, rel=1e-3)
    assert not layer.fc1.bias.any() and layer.final_layer_norm.weight.eq(1).all()


def test_hat_s_subnet_files(shared, tmp_path):
    files = sorted(shared("data/hat/configs").glob("*/subtransformer/HAT_*.yml"))
    first, *_ = subnets = list(map(ehat.load_subnet, files))
    assert len(subnets) == 4 and first.attended_layers == (3, 1, 1, 1, 1)
    first.save(tmp_path / "subnet.json")
    assert ehat.load_subnet(tmp_path / "subnet.json") == first
    text = files[0].read_text().replace("num-subtransformer: 5", "num-subtransformer: 2")
    (tmp_path / "searched.yml").write_text(text)
    assert ehat.load_subnet(tmp_path / "searched.yml").decoder_ffn_sizes == (2048, 2048)


def test_a_space_lists_as_many_subnets_as_it_counts():
    one_layer = {"decoder-layer-num-choice": [1], "encoder-embed-choice": [24]}
    space = tiny_translator(**one_layer).load_space()
    assert len(set(space)) == space.size == 4**2 * 2 * 2**4


def test_subnets_that_do_not_fit():
    model = tiny_translator()
    sizes = model.full_subnet.to_dict()
    for change, message in [
        ({"cross_heads": [3, 4]}, "3 heads do not divide the attention width 16"),
        ({"decoder_width": 25}, "the decoder's width is 25, but the supernet's is only 24"),
        ({"attended_layers": [1, 3]}, "attends to 3 encoder layers"),
    ]:
        with pytest.raises(SubnetError, match=message):
            model(**batch(), subnet=ehat.TranslationSubnet(**sizes | change))
    with pytest.raises(SubnetError, match="the model has two"):
        model(**batch(), subnet=ehat.Subnet(8, [1], [8]))


def save_as_hat(model, path, extra_state=None, **settings):
    args = {key.replace("-", "_"): value for key, value in (HAT_SETTINGS | settings).items()}
    weights = model.state_dict() | {"encoder.version": torch.ones(1)}
    stored = {"args": argparse.Namespace(**args), "model": weights, "extra_state": extra_state}
    torch.save(stored, path, _use_new_zipfile_serialization=False)
    return path


def test_a_released_checkpoint_s_meters_need_no_fairseq(tmp_path, monkeypatch):
    model, meters = tiny_translator(), types.ModuleType("fairseq.meters")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "fairseq", meters)
        patch.setitem(sys.modules, "fairseq.meters", meters)
        pickled = {}
        for name in "AverageMeter", "TimeMeter", "StopwatchMeter":
            setattr(meters, name, type(name, (), {"__module__": "fairseq.meters"}))
            pickled[name] = getattr(meters, name)()
            pickled[name].sum, pickled[name].start_time = torch.ones(()), None
        file = save_as_hat(model, tmp_path / "released.pt", {"train_meters": pickled})
    loaded = ehat.SupernetForTranslation.from_hat_checkpoint(file)
    assert torch.equal(loaded(**batch()).logits, model(**batch()).logits)
    assert loaded.load_space() == model.load_space()


def test_bad_checkpoints(tmp_path):
    class Program:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    model, file = tiny_translator(), tmp_path / "checkpoint.pt"
    for make, message in [
        (lambda: None, "there is no checkpoint at"),
        (lambda: save_as_hat(model, file, Program()), "pickles objects that"),
        (lambda: os.truncate(save_as_hat(model, file), file.stat().st_size - 999), "is truncated"),
        (lambda: torch.save(model.state_dict(), file), "not a HAT checkpoint"),
        (lambda: save_as_hat(model, file, qkv_dim=8), "do not fit its own args"),
        (lambda: save_as_hat(model, file, encoder_learned_pos=True), "has encoder-learned-pos"),
    ]:
        make()
        with pytest.raises(InputError, match=message):
            ehat.SupernetForTranslation.from_hat_checkpoint(file)
    assert not (tmp_path / "ran").exists()
