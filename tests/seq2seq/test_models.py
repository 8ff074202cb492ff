"""T5, BART and Marian compute what transformers does, whole and cut."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
import transformers

import ehat
from ehat import InputError, SubnetError
from ehat.distillation.divergence import TeacherDivergence
from ehat.distillation.loss import DistillationLoss, DistillationSettings
from ehat.models.layers.captured import CapturedOutputs
from ehat.pruning.importance import order_by_scores
from ehat.pruning.ordering import find_ordering
from ehat.pruning.refitting import refitted

from ..support.backends import poison_outside
from ..support.seq2seq import END, FREE, save_source, tiny_batch, tiny_config

load = ehat.SupernetForSeq2SeqLM.from_pretrained


def assert_same_logits(ours, theirs, labels):
    is_target = labels != -100
    tolerance = 1e-4 * float(theirs.abs().max())
    torch.testing.assert_close(ours.cpu()[is_target], theirs[is_target], rtol=0, atol=tolerance)


@pytest.mark.parametrize("side", ["right", "left"])
def test_logits_loss_and_gradients(kind, side):
    stock, batch = save_source(kind, "model"), tiny_batch(padding_side=side)
    batch["labels"][0, 1] = -100  # in the middle, which the decoder reads as padding
    model = load("model")
    ours, theirs = model(**batch), stock(**batch)
    assert_same_logits(ours.logits, theirs.logits.detach(), batch["labels"])
    torch.testing.assert_close(ours.loss, theirs.loss)
    (ours.loss + theirs.loss).backward()
    expected = dict(stock.named_parameters())
    for name, parameter in model.named_parameters():
        wanted = expected.pop(name).grad
        tolerance = 1e-4 * max(float(wanted.abs().max()), 1)
        torch.testing.assert_close(parameter.grad, wanted, rtol=0, atol=tolerance)
    assert all(kind == "marian" and "embed_positions" in name for name in expected)
    assert model.count_parameters() == sum(x.numel() for x in model.parameters())


def test_a_subnet_reads_only_its_blocks_and_matches_its_export(kind, family):
    save_source(kind, "model")
    model, batch = load("model"), tiny_batch()
    small = model.get_active_subnet(FREE)
    assert model.count_parameters(FREE) == sum(x.numel() for x in small.parameters())
    for layer, kept in zip(model.blocks(FREE), small.blocks(), strict=True):
        for whole, part in zip(layer.weights(), kept.weights(), strict=True):
            for matrix, used in zip(whole.matrices, part.matrices, strict=True):
                matrix.data.copy_(poison_outside(matrix.detach(), *used.shape))
    with torch.no_grad():
        theirs = small.hf_model()(**batch).logits
        ours = model.to(family.device)(**batch, subnet=FREE).logits
    assert_same_logits(ours, theirs, batch["labels"])


def test_a_uniform_subnet_is_a_stock_model(kind):
    save_source(kind, "model")
    model = load("model")
    subnets = [*model.load_space("stock"), model.full_subnet.only_layers([1, 2], [2])]
    if model.config.model_type == "t5":  # whose config states a head's size
        heads = dict.fromkeys(("encoder_heads", "decoder_heads", "cross_heads"), (3,) * 3)
        subnets.append(dataclasses.replace(model.full_subnet, **heads))
    assert not any(model.get_active_subnet(x).export_spec().files for x in subnets)
    model.get_active_subnet(subnets[-1]).save_export(folder := Path())
    stock, batch = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder), tiny_batch()
    assert stock.config.num_hidden_layers == len(subnets[-1].encoder_heads)
    with torch.no_grad():
        ours = model(**batch, subnet=subnets[-1]).logits
        assert_same_logits(ours, stock(**batch).logits, batch["labels"])


def test_the_stock_class_refuses_a_free_shape(kind):
    save_source(kind, "model")
    load("model").get_active_subnet(FREE).save_export(Path())
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForSeq2SeqLM.from_pretrained(".", trust_remote_code=False)
    assert load(".").full_subnet == FREE.extracted()


@pytest.mark.parametrize("side", ["right", "left"])
def test_barts_classifier(side):
    stock = save_source("bart", "model", "SequenceClassification")
    model = ehat.SupernetForSequenceClassification.from_pretrained("model")
    batch = tiny_batch(padding_side=side) | {"labels": torch.tensor([0, 2, 1])}
    with torch.no_grad():
        for ours, theirs in [
            (model(**batch), stock(**batch)),
            (model(**batch, subnet=FREE), model.get_active_subnet(FREE).hf_model()(**batch)),
        ]:
            torch.testing.assert_close((ours.loss, ours.logits), (theirs.loss, theirs.logits))
    assert model.count_parameters() == sum(x.numel() for x in stock.parameters())
    with pytest.raises(InputError, match=f"lacks the end token {END}"):
        model(torch.tensor([[5, 6]]))


# Values that must give transformers' logits, whether or not the field changes them.
ACCEPTED = {
    **{"transformers_version": "4.2.0", "architectures": ["Anything"], "return_dict": False},
    **{"dtype": "float32", "chunk_size_feed_forward": 3, "problem_type": "regression"},
    **{"id2label": {0: "b", 1: "a"}, "label2id": {"b": 0, "a": 1}, "use_cache": False},
    **{"vocab_size": 50, "d_model": 16, "d_kv": 3, "d_ff": 9, "max_position_embeddings": 20},
    **dict.fromkeys(("num_layers", "num_decoder_layers", "encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("num_heads", "encoder_attention_heads", "decoder_attention_heads"), 2),
    **{"encoder_ffn_dim": 7, "decoder_ffn_dim": 11, "decoder_vocab_size": 30},
    **{"relative_attention_num_buckets": 6, "relative_attention_max_distance": 9},
    **dict.fromkeys(("dropout_rate", "dropout", "attention_dropout", "activation_dropout"), 0.3),
    **dict.fromkeys(("classifier_dropout", "encoder_layerdrop", "decoder_layerdrop"), 0.3),
    **{"layer_norm_epsilon": 0.1, "initializer_factor": 0.1, "init_std": 0.1},
    **{"feed_forward_proj": "gated-silu", "activation_function": "relu", "scale_embedding": True},
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "forced_eos_token_id"), 7),
    **{"decoder_start_token_id": 7, "is_decoder": True},
}
REFUSED = {"is_encoder_decoder": False, "share_encoder_decoder_embeddings": False}
REFUSED |= {"tie_word_embeddings": False, "output_hidden_states": True}


@pytest.mark.parametrize("kind", ["t5", "bart", "marian"])
def test_each_field_of_the_config_is_followed_or_refused(kind):
    batch = tiny_batch()
    for name in (field.name for field in dataclasses.fields(tiny_config(kind))):
        if name in REFUSED:
            with pytest.raises(InputError, match=name):
                ehat.SupernetForSeq2SeqLM(tiny_config(kind, **{name: REFUSED[name]}))(**batch)
            continue
        stock = save_source(kind, name, **{name: ACCEPTED[name]})
        for part in stock, stock.get_encoder(), stock.get_decoder():
            part.config.return_dict = True
        with torch.no_grad():
            ours = load(name)(**batch, return_dict=True).logits
            assert_same_logits(ours, stock(**batch, return_dict=True).logits, batch["labels"])


def test_ordering_keeps_the_outputs_and_a_fit_beats_a_cut(kind):
    save_source(kind, "model")
    model, batches = load("model"), [tiny_batch(9, seed=seed) for seed in range(12)]
    before, ordering = model(**batches[0]).logits.detach(), find_ordering(model, batches)
    order_by_scores(model, ordering.scores, None).apply(model)
    assert_same_logits(model(**batches[0]).logits.detach(), before, batches[0]["labels"])
    (fit,) = refitted(model, [FREE], batches, ordering.token_weights)
    divergence = TeacherDivergence(model, [tiny_batch(9, seed=99)])
    assert divergence(fit) < divergence(model, FREE)


def test_a_cut_t5s_states_count_against_the_size_of_its_teachers():
    stock, batch = save_source("t5", "model"), tiny_batch(1)
    teacher, taught = load("model"), CapturedOutputs(is_teacher=True)
    teacher(**batch, captured=taught)
    subnet = teacher.full_subnet.only_layers([0, 2], [0, 2])
    (student := teacher.get_active_subnet(subnet)).match_layers(subnet, teacher.full_subnet)
    settings = DistillationSettings(1, 1, hidden_weight=3, is_relative=True)
    loss = DistillationLoss(settings, student.count_targets(batch), taught)
    divergence = student(**batch, captured=(learned := loss.student_outputs())).loss

    ours, theirs = (x(**batch, output_hidden_states=True) for x in (student.hf_model(), stock))
    errors = [
        ((ours[key][n] - wanted).norm(dim=2) / wanted.norm(dim=2)).square().mean()
        for key in ("encoder_hidden_states", "decoder_hidden_states")
        for n, wanted in enumerate(theirs[key][2:], 1)
    ]
    torch.testing.assert_close(loss(divergence, learned), divergence + 3 * sum(errors) / 4)


def test_a_checkpoint_keeps_the_bias_of_the_logits():
    stock, examples = save_source("marian", "model"), [{"input_ids": [5, 1], "labels": [6, 1]}] * 4
    config = ehat.TrainingConfig(output_dir="run", max_steps=2)
    ehat.Trainer(load("model"), config, examples, examples).train()
    assert load("run/best").final_logits_bias.equal(stock.final_logits_bias)


def test_wrong_input_is_named():
    save_source("bart", "model")
    model, ids = load("model"), torch.tensor([[5, END]])
    with pytest.raises(InputError, match="the target is 41 tokens long, but 1 to 40 fit"):
        model(ids, labels=torch.full((1, 41), 5))
    with pytest.raises(SubnetError, match="keeps the width 24"):
        model(ids, labels=ids, subnet=dataclasses.replace(FREE, decoder_width=12))
    with pytest.raises(SubnetError, match="depth is 4"):
        model(ids, labels=ids, subnet=dataclasses.replace(FREE, kept_decoder_layers=[0, 3]))
    model.config.decoder_start_token_id = model.generation_config.decoder_start_token_id = None
    for call in lambda: model(ids, labels=ids), lambda: model.generate(ids):
        with pytest.raises(InputError, match="no decoder_start_token_id"):
            call()
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"decoder_layers": 10**6}))
    with pytest.raises(InputError, match="decoder_layers is 1000000"):
        load("model")
