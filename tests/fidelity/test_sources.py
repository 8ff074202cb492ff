"""All of a model's folder is followed, known to be harmless, or refused by name."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import ehat

from ..support.stock import TEXTS, save_stock

TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %} so?"
PAIRS = [(TEXTS[0], TEXTS[1]), (TEXTS[0], TEXTS[2]), (TEXTS[1], TEXTS[3] * 9)]
TRAIN = "train --max_steps 1 --space full --output_dir ."


def read(file):
    return json.loads(Path(file).read_text())


def edit(file, **changes):
    Path(file).write_text(json.dumps(read(file) | changes))


def write_pairs():
    rows = ({"query": q, "document": d, "label": n % 2} for n, (q, d) in enumerate(PAIRS))
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return [(query.strip(), document.strip()) for query, document in PAIRS]


@pytest.mark.parametrize("file", ["thresholds.json", "sparse_linear.pt", "handler.py"])
def test_a_planted_file_is_refused(ehat_says, file):
    save_stock("model", "bert", "SequenceClassification")
    for harmless in "notes.txt", "training_args.bin", "eval_results.json", "tf_model.h5":
        Path("model", harmless).write_text("")
    ehat_says("export model --output_dir first")
    Path("model", file).write_text("{}")
    assert f"holds {file}" in ehat_says("export model --output_dir second", 2)
    Path("first", file).write_text("{}")  # the user's own, beside what eHAT has written
    ehat_says("export first --output_dir second")


@pytest.mark.parametrize(
    "file",
    ["config", "sentence_bert_config", "config_sentence_transformers", "1_Pooling/config"],
)
def test_a_planted_key_is_refused(ehat_says, file):
    save_stock("body", "bert", None)
    SentenceTransformer("body", device="cpu").save("model", create_model_card=False)
    edit(f"model/{file}.json", doubles_its_vectors=True)
    assert "doubles_its_vectors" in ehat_says("export model --output_dir out", 2)


def test_a_missing_family_is_named_without_its_weights():
    transformers.MambaConfig().save_pretrained("model")
    with pytest.raises(ehat.InputError, match="'mamba', which eHAT lacks"):
        ehat.SupernetForCausalLM.from_pretrained("model")


def test_a_run_and_its_export_edit_only_what_has_changed(ehat_says):
    save_stock("model", "llama", "CausalLM")
    stated = {key: x for key, x in read("model/config.json").items() if key != "rope_parameters"}
    Path("model/config.json").write_text(json.dumps(stated | {"rope_theta": 77.0}))
    edit("model/tokenizer_config.json", legacy=True, additional_special_tokens=["z"])
    Path("text.txt").write_text(TEXTS[3] * 9)
    ehat_says(
        f"{TRAIN} --model_name_or_path model --train_file text.txt --validation_file text.txt"
    )
    ehat.export("clm", "out", subnet=ehat.Subnet(16, [2], [8], None, None, [1]))

    def changes(file):
        old, new = read(f"model/{file}"), read(f"out/{file}")
        return {key for key in old | new if old.get(key) != new.get(key)}

    assert changes("config.json") == {
        "num_hidden_layers",
        "intermediate_size",
        "ehat_format_version",
    }
    assert changes("tokenizer_config.json") == {"model_max_length", "pad_token", "padding_side"}


def test_a_model_in_memory_states_its_rotary_base_in_both_spellings():
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 77.0}
    ehat.export(save_stock("model", "llama", "CausalLM", rope_parameters=rope), "out")
    stated = read("out/config.json")
    assert {"rope_theta": stated["rope_theta"], **stated["rope_scaling"]} == rope


def test_a_modernbert_whose_global_layers_have_no_period_is_no_ordinary_checkpoint():
    save_stock("model", "modernbert", "SequenceClassification", num_hidden_layers=9)
    for name, layers in {"even": [0, 1, 3, 5], "uneven": [0, 3, 4, 5]}.items():
        done = ehat.export("model", name, subnet=ehat.Subnet(16, [2] * 4, [24] * 4, None, layers))
        assert done.needs_remote_code == (name == "uneven")
    assert read("even/config.json")["global_attn_every_n_layers"] == 2
    model = ehat.SupernetForSequenceClassification.from_pretrained("model")
    assert len({*model.stock_layers([0, 3, 4, 5])} & {0, 3, 4, 5}) == 3
    for subnet in model.load_space("stock"):
        assert not hasattr(model.get_active_subnet(subnet).config, "ehat_shape")


def test_a_setfit_head_goes_along_unread(ehat_says):
    save_stock("body", "bert", None)
    SentenceTransformer("body", device="cpu").save("model", create_model_card=False)
    Path("model/model_head.pkl").write_bytes(b"no pickle at all")
    ehat_says("export model --output_dir out")
    assert Path("out/model_head.pkl").read_bytes() == b"no pickle at all"
    write_pairs()
    train = (
        f"{TRAIN} --model_name_or_path model --train_file pairs.jsonl --validation_file pairs.jsonl"
    )
    for task in "embed", "rerank":
        assert "SetFit" in ehat_says(f"{train} --task {task}", 2)


@pytest.mark.parametrize("kind", ["template", "saved template", "prompt", "settings", "unused"])
def test_a_reranker_reads_what_cross_encoder_does(ehat_says, records, kind):
    save_stock("model", "llama", "SequenceClassification", num_labels=1, pad_token_id=1)
    edit("model/tokenizer_config.json", pad_token="<pad>", model_max_length=120)
    if "template" in kind:
        Path("model/chat_template.jinja").write_text(TEMPLATE)
    if kind != "template":
        prompt = (
            {"prompts": {"ask": "find: "}, "default_prompt_name": "ask"} if kind == "prompt" else {}
        )
        CrossEncoder("model", device="cpu", **prompt).save("saved", create_model_card=False)
        Path("model").rename("plain"), Path("saved").rename("model")
    if kind == "settings":
        edit("model/sentence_bert_config.json", processing_kwargs={"text": {"max_length": 9}})
    if kind == "unused":
        Path("model/chat_template.jinja").write_text(TEMPLATE)
    pairs, files = write_pairs(), "--train_file pairs.jsonl --validation_file pairs.jsonl"
    ehat_says(f"{TRAIN} --task rerank --model_name_or_path model {files} --learning_rate 0")
    ehat_says("export rerank --output_dir out")
    expected = CrossEncoder("model", device="cpu").predict(pairs)
    assert CrossEncoder("out", device="cpu").predict(pairs) == pytest.approx(expected, abs=1e-5)
    assert read("out/config.json").get("problem_type") is None
    for name in "model", "rerank", "out":
        rows = records(f"predict {name} --task rerank --input pairs.jsonl")
        assert [row["probability"] for row in rows] == pytest.approx(expected, abs=1e-5)


def test_an_embedder_reads_through_its_template(ehat_says, records):
    save_stock("model", "llama", "CausalLM")
    edit("model/tokenizer_config.json", pad_token="<pad>")
    Path("model/chat_template.jinja").write_text(TEMPLATE)
    Path("texts.txt").write_text("\n".join(texts := [TEXTS[0], (TEXTS[3] * 9).strip()]))
    ehat_says("export model --task embed --output_dir out")
    expected = SentenceTransformer("model", device="cpu").encode(texts, convert_to_tensor=True)
    served = SentenceTransformer("out", device="cpu").encode(texts, convert_to_tensor=True)
    ours = [row["embedding"] for row in records("predict model --task embed --input texts.txt")]
    torch.testing.assert_close([served, torch.tensor(ours)], [expected] * 2, atol=1e-4, rtol=0)


def save_lora(base, **settings):
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **settings))
    for weight in (parameter for parameter in adapted.parameters() if parameter.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained("adapter")
    return adapted.eval()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("target", ["lm_head", "embed_tokens", "added tokens"])
def test_a_lora_on_a_table_answers_as_in_peft(target):
    base, _ = save_stock("model", "llama", "CausalLM", tie_word_embeddings=True)
    if target == "added tokens":
        base.resize_token_embeddings(300)
        adapted = save_lora(base, modules_to_save=["embed_tokens", "lm_head"])
    else:
        adapted = save_lora(base, target_modules=["q_proj", target])
    ids = torch.tensor([[5, 9, 33, 100, 7]])
    ours = ehat.SupernetForCausalLM.from_pretrained("adapter")(ids).logits
    torch.testing.assert_close(ours, adapted(input_ids=ids).logits, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "settings", [{"lora_bias": True}, {"layer_replication": [[0, 2], [1, 2]]}], ids=str
)
def test_a_lora_that_cannot_be_merged_is_refused(ehat_says, settings):
    save_lora(save_stock("model", "llama", "CausalLM")[0], **settings)
    assert next(iter(settings)) in ehat_says("export adapter --output_dir out", 2)


def test_an_export_is_checked_on_short_rows_whatever_its_limit(monkeypatch):
    save_stock("model", "bert", None, max_position_embeddings=8192)
    lengths, forward = [], transformers.BertModel.forward

    def noting(self, input_ids, **inputs):
        lengths.append(input_ids.size(1))
        return forward(self, input_ids, **inputs)

    monkeypatch.setattr(transformers.BertModel, "forward", noting)
    ehat.export("model", "out", ehat.RunOptions(task="embed"))
    assert max(lengths) == 512 and SentenceTransformer("out").max_seq_length == 8192
