"""An embedder gives what sentence-transformers gives, and so does its export."""

import json
from pathlib import Path

import onnxruntime
import peft
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from torch.testing import assert_close

import ehat
from ehat.loading.detection import evident_task
from ehat.models.sbert.pooling import MODES

from ..support.embedders import save_embedder
from ..support.stock import TEXTS, save_stock

DENSE = {"in_features": 16, "out_features": 10}
NARROW = ehat.Subnet(8, [1], [12], layers=[1])
PROMPTED = {"prompts": {"query": "why: ", "short": "a "}, "default_prompt_name": "short"}


def theirs(model, **options):
    model = (
        SentenceTransformer(model, device="cpu", trust_remote_code=True)
        if isinstance(model, str)
        else model
    )
    return model.encode(TEXTS, convert_to_tensor=True, **options)


def load(folder):
    model = ehat.SupernetForEmbedding.from_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "pooling", "steps", "options"),
    [
        *(("bert", mode, (), {}) for mode in MODES.values()),
        ("mpnet", "cls", ("normalize",), PROMPTED),
        ("roberta", ["mean", "max"], (DENSE | {"in_features": 32}, "normalize"), {}),
        (
            "distilbert",
            "mean",
            ("normalize", DENSE | {"bias": False, "activation_function": None}),
            {},
        ),
        ("gpt2", "lasttoken", (DENSE,), {"truncate_dim": 7}),
        ("bloom", "weightedmean", (), {}),
    ],
)
def test_the_source_its_saves_and_a_narrow_export(name, pooling, steps, options):
    expected = theirs(save_embedder("model", name, pooling, steps, **options))
    model, tokenizer = load("model")
    assert_close(model.encode(TEXTS, tokenizer, batch_tokens=20), expected)

    torch.nn.init.normal_(model.correction.weight)
    narrow = model.encode(TEXTS, tokenizer, subnet=NARROW)
    assert narrow.shape == expected.shape
    model.save_pretrained("saved")
    tokenizer.save_pretrained("saved")
    assert_close(theirs("saved"), expected)
    ehat.export("saved", "out", subnet=NARROW)
    assert_close(theirs("out"), narrow)
    assert_close(load("out")[0].encode(TEXTS, tokenizer), narrow)


def test_prompts_and_the_length_limit_reach_the_export_and_onnx(records, ehat_says):
    source = save_embedder("model", steps=(DENSE, "normalize"), max_seq_length=12, **PROMPTED)
    Path("in.txt").write_text("\n".join(TEXTS))
    got = [row["embedding"] for row in records("predict model --input in.txt --prompt_name query")]
    assert_close(torch.tensor(got), theirs(source, prompt_name="query"))
    assert "no prompt 'other'" in ehat_says("predict model --input in.txt --prompt_name other", 2)

    said = ehat_says("export model --output_dir out --onnx --document_prompt 'text: '")
    exported = SentenceTransformer("out", device="cpu")
    assert "SentenceTransformer('out')" in said and exported.max_seq_length == 12
    assert_close(theirs(exported, prompt_name="document"), theirs(source, prompt="text: "))
    assert [type(x).__name__ for x in exported] == ["Transformer", "Pooling", "Dense", "Normalize"]
    batch = exported.tokenizer(
        TEXTS, padding=True, truncation=True, return_token_type_ids=False, return_tensors="np"
    )
    (vectors,) = onnxruntime.InferenceSession("out/model.onnx").run(
        ["sentence_embedding"], dict(batch)
    )
    assert_close(torch.from_numpy(vectors), theirs(source, prompt=""))


def test_a_new_export_leaves_no_module_of_the_old_one_and_the_users_files(ehat_says):
    save_embedder("model")
    ehat_says("export model --space stock --subnet smallest --output_dir out")
    Path("out/2_Dense/notes.txt").write_text("mine")
    ehat_says("export model --output_dir out --overwrite")
    assert [file.name for file in Path("out/2_Dense").iterdir()] == ["notes.txt"]
    assert_close(theirs("out"), theirs("model"))


def test_what_sentence_transformers_changes_in_a_save_counts():
    save_embedder("model", steps=(DENSE,))
    model, tokenizer = load("model")
    model.save_pretrained("saved")
    tokenizer.save_pretrained("saved")
    changed = SentenceTransformer("saved", device="cpu")
    torch.nn.init.normal_(changed[2].linear.weight)
    changed.save("changed", create_model_card=False)
    assert_close(load("changed")[0].encode(TEXTS, tokenizer), theirs(changed))


def test_lower_case_is_kept():
    save_embedder("model", "roberta")
    Path("model/sentence_bert_config.json").write_text('{"do_lower_case": true}')
    ehat.export("model", "out")
    model, tokenizer = load("out")
    assert_close(model.encode([text.upper() for text in TEXTS], tokenizer), theirs("model"))


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("modules.json", {"type": "sentence_transformers.models.LayerNorm"}, "module LayerNorm"),
        ("modules.json", {"type": "custom.Dense"}, "module custom.Dense"),
        ("modules.json", {"path": "../2_Dense"}, "outside its folder"),
        ("1_Pooling/config.json", {"include_prompt": False}, "include_prompt"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("2_Dense/config.json", {"activation_function": "os.system"}, "os.system"),
        ("2_Dense/config.json", {"out_features": 3}, "lacks the weights"),
        ("2_Dense/config.json", {"out_features": 10**12}, "out_features"),
        ("sentence_bert_config.json", {"query_expansion": {"length": 8}}, "query_expansion"),
    ],
)
def test_what_ehat_lacks_is_refused_by_name(ehat_says, file, change, cause):
    save_embedder("model", steps=(DENSE,))
    content = json.loads((path := Path("model", file)).read_text())
    (content[-1] if isinstance(content, list) else content).update(change)
    path.write_text(json.dumps(content))
    assert cause in ehat_says("export model --output_dir out", 2)


@pytest.mark.parametrize(("name", "head"), [("bert", "MaskedLM"), ("bloom", "CausalLM")])
def test_a_plain_checkpoint_is_pooled_as_the_library_would(name, head):
    _, tokenizer = save_stock("model", name, head, pad_token_id=1)
    tokenizer.pad_token = tokenizer.pad_token or "<pad>"
    tokenizer.save_pretrained("model")
    assert_close(load("model")[0].encode(TEXTS, tokenizer), theirs("model"))


def test_another_head_on_an_embedder_is_no_embedder():
    save_embedder("model")
    load("model")[0].save_pretrained("saved")
    classifier = ehat.SupernetForSequenceClassification.from_pretrained("saved")
    assert not hasattr(classifier.config, "ehat_embedder")

    settings = peft.LoraConfig(task_type="SEQ_CLS")
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained("model", num_labels=1)
    peft.get_peft_model(scorer, settings).save_pretrained("lora")
    save_stock("model", "bert", "TokenClassification")
    assert [evident_task(Path(name)) for name in ("lora", "model")] == ["text", "tag"]
