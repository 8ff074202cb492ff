"""`generate` writes transformers' texts, under each entry of a generation config."""

import os

import pytest
import torch
import transformers

import ehat

from ..support.seq2seq import END, FREE, PAD, save_source, tiny_batch

large = pytest.mark.skipif(not os.environ.get("EHAT_LARGE_MODELS"), reason="it downloads 1.6 GB")
BEAMS = {"num_beams": 3}
SETTINGS = [
    {},
    BEAMS,
    BEAMS | {"early_stopping": True, "num_return_sequences": 3},
    BEAMS | {"early_stopping": "never", "length_penalty": 2.0},
    BEAMS | {"length_penalty": 0.3, "num_return_sequences": 2},
    BEAMS | {"no_repeat_ngram_size": 2, "min_length": 6, "forced_bos_token_id": 9},
    BEAMS | {"bad_words_ids": [[PAD], [7, 8]], "renormalize_logits": True},
    BEAMS | {"repetition_penalty": 1.5, "forced_eos_token_id": END, "max_length": 5},
    {"no_repeat_ngram_size": 1, "min_new_tokens": 4, "suppress_tokens": [5, 6]},
    {"begin_suppress_tokens": [*range(20)], "forced_bos_token_id": 9},
    {"decoder_start_token_id": 11},
]


def up_to_the_ends(sequences):
    """transformers fills a finished beam with other ids than its padding."""
    rows = sequences[:, 1:].tolist()
    return [row[: row.index(END) + 1] if END in row else row for row in rows]


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: ",".join(settings))
def test_a_checkpoints_config_gives_the_texts_of_transformers(kind, settings):
    stock = save_source(kind, "model")
    for table in stock.get_output_embeddings(), stock.get_input_embeddings():
        table.weight.data[END] = table.weight[7:].mean(0) * 5  # so that texts end at many lengths
    stock.generation_config.update(**{"max_length": 12, "_from_model_config": False} | settings)
    stock.save_pretrained("model")
    batch = tiny_batch(8)
    del batch["labels"]
    ours = ehat.SupernetForSeq2SeqLM.from_pretrained("model").generate(**batch)
    assert up_to_the_ends(ours) == up_to_the_ends(stock.generate(**batch))


def test_a_subnet_writes_what_its_export_does(kind, family):
    save_source(kind, "model")
    model, batch = ehat.SupernetForSeq2SeqLM.from_pretrained("model"), tiny_batch(2)
    del batch["labels"]
    theirs = model.get_active_subnet(FREE).hf_model().generate(**batch, **BEAMS, max_new_tokens=4)
    ours = model.to(family.device).generate(**batch, **BEAMS, max_new_tokens=4, subnet=FREE)
    assert up_to_the_ends(ours) == up_to_the_ends(theirs)


ARTICLE = (
    "The council voted on Tuesday to close the old bridge to cars from March. Engineers had found "
    "cracks in two of its piers, and repairs will take about a year. Buses will use the ring road, "
    "which adds ten minutes to most journeys. Shop owners on both banks fear that they will lose "
    "customers, and have asked for lower rents until the bridge opens again."
)


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("google-t5/t5-small", "translate English to German: "),
        ("google/flan-t5-small", "summarize: "),
        pytest.param("facebook/bart-large-cnn", "", marks=large),
    ],
)
@torch.no_grad()
def test_real_models(from_the_hub, name, prefix):
    tokenizer = transformers.AutoTokenizer.from_pretrained(from_the_hub(name))
    stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    model = ehat.SupernetForSeq2SeqLM.from_pretrained(name)
    sources = [prefix + ARTICLE, prefix + "Two dogs play in the snow."]
    batch = tokenizer(sources, padding=True, return_tensors="pt")
    limit = {} if stock.generation_config.max_length else {"max_new_tokens": 24}
    for beams in 1, 4:
        ours, theirs = (x.generate(**batch, num_beams=beams, **limit) for x in (model, stock))
        written = [tokenizer.batch_decode(x, skip_special_tokens=True) for x in (ours, theirs)]
        assert written[0] == written[1]
    ours, theirs = (x(**batch, decoder_input_ids=theirs).logits for x in (model, stock))
    print(f"{name}: {(ours - theirs).abs().max() / theirs.abs().max():.1e} of the largest logit")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * float(theirs.abs().max()))
