"""An export tokenises and answers as eHAT's commands do."""

from pathlib import Path

import pytest
import torch
import transformers

import ehat

from ..support.generators import tiny_translator
from ..support.models import HEADS, tiny_model
from ..support.stock import TEXTS, save_stock, stock_config, stock_tokenizer

TRAIN = "train --max_steps 1 --max_seq_length 12 --space dynabert --output_dir ."
ON_ROWS = "--task text --text_columns text --train_file rows.csv --validation_file rows.csv"


@pytest.fixture
def rows():
    lines = (f'"{text.strip()}",{"ab"[number % 2]}\n' for number, text in enumerate(TEXTS))
    Path("rows.csv").write_text("text,label\n" + "".join(lines))
    return [text.strip() for text in TEXTS]


@pytest.mark.parametrize("family", ["bert", "gpt2"])
@pytest.mark.parametrize("subnet", ["largest", "smallest"])
def test_the_pipeline_reads_the_trained_length(ehat_says, records, rows, family, subnet):
    save_stock("model", family, None)
    ehat_says(f"{TRAIN} {ON_ROWS} --model_name_or_path model")
    ehat_says(f"export text --subnet {subnet} --output_dir out")
    ours = records(f"predict text --subnet {subnet} --input rows.csv")
    classify = transformers.pipeline("text-classification", "out", trust_remote_code=True)
    is_stock = not Path("out/modeling_subnet.py").exists()
    assert classify(rows, **{"truncation": True} if is_stock else {}) == [
        {"label": row["label"], "score": pytest.approx(row["probability"], abs=1e-5)}
        for row in ours
    ]


def test_a_language_model_drops_a_classifiers_end_token(ehat_says, rows):
    save_stock("model", "gpt2", None)
    ehat_says(f"{TRAIN} {ON_ROWS} --model_name_or_path model")
    ehat_says("export text --task clm --output_dir direct")
    files = "--train_file rows.csv --validation_file rows.csv"
    ehat_says(f"{TRAIN} --task clm {files} --model_name_or_path text")
    for folder in "direct", "clm/best":
        assert 0 not in transformers.AutoTokenizer.from_pretrained(folder)("red")["input_ids"]


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_two_heads_serve_the_pipeline_and_the_usual_keywords(ehat_says, records, family):
    config = stock_config(family, id2label={0: "None", 1: "Entailment"}, initializer_range=0.3)
    model = ehat.SupernetForClassificationAndRegression(config).eval()
    model.regressor.bias.data.fill_(3.5)
    model.save_pretrained("model"), stock_tokenizer(family).save_pretrained("model")
    Path("rows.csv").write_text("premise,hypothesis\na b,c d")
    ehat_says("export model --task assin2 --output_dir out")
    (ours,) = records("predict model --task assin2 --input rows.csv")
    classify = transformers.pipeline("text-classification", "out", trust_remote_code=True)
    expected = {"label": ours["label"], "score": ours["probability"], "value": ours["value"]}
    assert classify({"text": "a b", "text_pair": "c d"}) == pytest.approx(expected, abs=1e-5)

    ids, labels = torch.tensor([[5, 6, 7]]), torch.tensor([[1, 2.5]])
    out = classify.model(ids, labels=labels, output_hidden_states=True, return_dict=True)
    torch.testing.assert_close(out.loss, model(ids, labels=labels).loss)
    assert len(out.hidden_states) == 3
    embedded = classify.model.get_input_embeddings()(ids)
    (logits,) = classify.model(inputs_embeds=embedded, return_dict=False, use_cache=False)
    torch.testing.assert_close(logits, out.logits)


@pytest.mark.parametrize("head", [*HEADS, "translation"])
def test_transformers_loads_a_saved_subnet(head):
    ids, more = torch.tensor([[5, 6, 7]]), {}
    if head == "translation":
        model, loader, more = tiny_translator(), "Seq2SeqLM", {"decoder_input_ids": ids}
        subnet = model.load_space().smallest
    else:
        model, subnet = tiny_model(HEADS[head]), ehat.Subnet(18, [3, 2], [7, 40])
        loader = {"spans": "QuestionAnswering", "mlm": "MaskedLM"}.get(head)
    model.get_active_subnet(subnet).save_pretrained("small")
    loader = getattr(transformers, f"AutoModelFor{loader or 'SequenceClassification'}")
    got = loader.from_pretrained("small", trust_remote_code=True)(ids, return_dict=True, **more)
    torch.testing.assert_close(got[0], model(ids, subnet=subnet, **more)[0])
    again = type(model).from_pretrained("small")
    torch.testing.assert_close(again(ids, **more)[0], got[0])


def test_an_export_that_tokenises_otherwise_is_not_written(ehat_says, monkeypatch):
    save_stock("model", "bert", "SequenceClassification")

    def without_the_length(_, model, folder):
        stock_tokenizer("bert").save_pretrained(folder)

    monkeypatch.setattr("ehat.tasks.base.pretrained.save_for_serving", without_the_length)
    said = ehat_says("export model --task text --max_seq_length 9 --output_dir out", 2)
    assert "gives other ids" in said and not any(Path("out").iterdir())


def test_a_rotary_classifier_takes_a_batch_in_onnx_runtime():
    save_stock("model", "llama", "SequenceClassification", pad_token_id=0, num_hidden_layers=1)
    assert ehat.export("model", "out", onnx=True).differences["ONNX Runtime"] < 1e-4
