"""A folder with a tiny stand-in for each model and file that the docs' commands name. A local
folder goes before the hub, so the commands run as they are written."""

import json
import random
import shutil
from pathlib import Path

import transformers
import yaml

from ehat.latency.terms import HAT_COLUMNS

from . import seq2seq
from .corpora import binarise, write_config, write_text
from .generators import tiny_gpt, tiny_gpt_tokenizer
from .images import picture, save_image_model, save_pictures
from .llamas import TEMPLATE, save_llama
from .models import tiny_config, tiny_tokenizer
from .runs import ROOT
from .stock import stock_tokenizer

ENCODERS = [
    "bert-base-uncased",
    "sentence-transformers/all-MiniLM-L6-v2",
    "google/bert_uncased_L-2_H-128_A-2",
]
FINE_TUNED = {
    "cross-encoder/ms-marco-MiniLM-L6-v2": transformers.BertForSequenceClassification,
    "dslim/bert-base-NER": transformers.BertForTokenClassification,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        transformers.BertForSequenceClassification
    ),
}
SPLITS = ("train", 40), ("valid", 6), ("test", 6)


def fill_current_folder():
    shutil.copytree(ROOT / "examples", "examples")
    for name in ENCODERS:
        tiny_tokenizer().save_pretrained(name)
        transformers.BertModel(tiny_config(max_position_embeddings=128)).save_pretrained(name)
    for name, kind in FINE_TUNED.items():
        tiny_tokenizer().save_pretrained(name)
        config = tiny_config(max_position_embeddings=128, num_labels=2 - ("marco" in name))
        kind(config).save_pretrained(name)
    _shorten_recipes()
    tiny_gpt_tokenizer().save_pretrained("distilbert/distilgpt2")
    tiny_gpt(n_positions=128).save_pretrained("distilbert/distilgpt2")
    for name in "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct":
        sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
        sizes |= {"max_position_embeddings": 512}
        save_llama(folder=name, **sizes, head_dim=32, intermediate_size=64, num_hidden_layers=2)
    (tokenizer := stock_tokenizer("llama")).chat_template = TEMPLATE
    tokenizer.save_pretrained(name)
    messages = [{"role": role, "content": "a"} for role in ("user", "assistant")]
    _write("chats.jsonl", [json.dumps({"messages": messages})] * 2)
    _write_encoder_decoders()
    _write_images()
    _write_texts(random.Random(0))
    _write_translation_files(random.Random(0))


def _shorten_recipes():
    for job in "rerank", "tag", "multilabel":
        recipe = yaml.safe_load((path := Path(f"examples/{job}.yaml")).read_text())
        path.write_text(yaml.safe_dump(recipe | {"max_steps": 3, "full_size_steps": 1}))


def _write(path, lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{line}\n" for line in lines))


def _write_encoder_decoders():
    stock = seq2seq.save_source("t5", "google-t5/t5-small")
    stock.generation_config.update(max_length=4, _from_model_config=False)
    stock.generation_config.save_pretrained("google-t5/t5-small")
    names = dict(enumerate(["contradiction", "neutral", "entailment"]))
    seq2seq.save_source(
        "bart", "facebook/bart-large-mnli", "SequenceClassification", id2label=names
    )
    _write("sentences.txt", texts := seq2seq.texts(30))
    _write("summaries.csv", ["text,summary", *(f"{text},{text[:3]}" for text in texts)])


def _write_images():
    save_image_model("google/vit-base-patch16-224", "vit")
    save_image_model("facebook/dinov2-small", "dinov2", "", num_hidden_layers=2)
    save_pictures("pets")
    Path("photos").mkdir()
    for number in range(30):
        picture(number).save(f"photos/{number}.jpg")


def _write_texts(rng):
    def text():
        return " ".join(rng.choices("abcdefgh", k=4))

    def table(path, separator, header, labels, count):
        rows = [(text(), text(), labels[row % 2]) for row in range(count)]
        _write(path, map(separator.join, [header, *rows]))

    for split, count in ("train", 1280), ("dev", 8):  # more updates than the recipe's warm-up
        table(f"glue/MRPC/{split}.tsv", "\t", ("#1 String", "#2 String", "Quality"), "01", count)
        table(f"{split}.csv", ",", ("title", "body", "topic"), ("art", "law"), count)
        header, labels = ("sentence1", "sentence2", "label"), ("entailment", "not_entailment")
        table(f"glue/RTE/{split}.tsv", "\t", header, labels, 8)
        _write(f"{split}.conll", ["a B-X", "b I-X", "c O"])
        answers = [{"text": "a", "answer_start": 0}]
        paragraphs = [
            {"context": text(), "qas": [{"question": text(), "answers": answers}]} for _ in range(3)
        ]
        _write(f"{split}.json", [json.dumps({"data": [{"paragraphs": paragraphs}]})])
    table("pairs.csv", ",", ("sentence1", "sentence2", "score"), "05", 8)
    _write("reviews.csv", ["review", *(text() for _ in range(40))])
    for name in "tagged", "tagged-dev":
        _write(f"{name}.csv", ["text,labels", f"{text()},art;law", f"{text()},"])
    for name in "texts", "wiki", "books", "valid":
        _write(f"{name}.txt", [text() for _ in range(100)])


def _write_translation_files(rng):
    shutil.copy(write_text(Path("multi30k"), SPLITS) / "test.de", ".")
    binarise(write_text(Path("binarised"), SPLITS))
    for name in "space.yml", "common.yml":
        write_config(Path(name), **{"max-update": 12})
    write_config(
        Path("gpu_titanxp.yml"), **{"lat-dataset-path": "timed.csv", "lat-dataset-size": 4}
    )
    search = ["restore-file: checkpoints/translation", "latency-constraint: 1000", "evo-iter: 1"]
    sizes = [f"{name}-size: 2" for name in ("population", "parent", "mutation", "crossover")]
    _write("titanxp.yml", search + sizes)
    header = [*HAT_COLUMNS, "latency_mean_encoder", "latency_mean_decoder"]
    rows = [[str(rng.choice([1, 12, 24, 40])) for _ in header] for _ in range(40)]
    _write("latencies.csv", map(",".join, [header, *rows]))
