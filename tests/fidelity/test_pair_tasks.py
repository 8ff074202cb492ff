"""Training and scoring embedders and rerankers, against sentence-transformers' own figures."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import spearmanr
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from sklearn.metrics import label_ranking_average_precision_score, ndcg_score
from torch.testing import assert_close

import ehat

from ..support.embedders import save_embedder
from ..support.stock import save_stock

DOCUMENTS = [f"{a} {b}{a} and {b}" for a in ("sea", "law", "art", "sky") for b in "xyz"]
QUERIES = [f"what of {text[:8]}" for text in DOCUMENTS]
SCORES = [number * 7 % 5 for number in range(12)]
TRAIN = "train --model_name_or_path model --output_dir runs --cpu --warmup_steps 0 --space stock"


@pytest.fixture(autouse=True)
def files(in_empty_folder):
    rows = (f"{q},{d},{x}" for q, d, x in zip(QUERIES, DOCUMENTS, SCORES, strict=True))
    Path("scored.csv").write_text("\n".join(["a,b,score", *rows]))
    Path("texts.txt").write_text("\n".join(QUERIES + DOCUMENTS))
    paragraphs = [
        {
            "context": d,
            "qas": [
                {"question": q, "answers": [{"text": d, "answer_start": 0}]},
                {"question": "none", "answers": []},
            ],
        }
        for q, d in zip(QUERIES, DOCUMENTS, strict=True)
    ]
    Path("squad.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))


def test_an_embedders_scores(records):
    source = save_embedder("model", prompts={"query": "q ", "document": "d "})
    (scored,) = records("eval model --validation_file scored.csv --text_columns a b")
    cosines = source.similarity_pairwise(source.encode(QUERIES), source.encode(DOCUMENTS))
    assert scored["spearman"] == pytest.approx(spearmanr(cosines, SCORES)[0])
    values = [
        row["value"] for row in records("predict model --input scored.csv --text_columns a b")
    ]
    assert values == pytest.approx(cosines.tolist(), abs=1e-6)

    (retrieved,) = records("eval model --validation_file squad.json --source_model model")
    matrix = source.similarity(source.encode_query(QUERIES), source.encode_document(DOCUMENTS))
    assert retrieved["ndcg_at_10"] == pytest.approx(ndcg_score(np.eye(12), matrix, k=10))
    ranks = (matrix > matrix.diagonal()[:, None]).sum(1)
    assert retrieved["recall_at_10"] == pytest.approx((ranks < 10).float().mean())
    assert retrieved["source_index_ndcg_at_10"] == pytest.approx(retrieved["ndcg_at_10"])


def test_the_losses_are_those_of_sentence_transformers():
    source = save_embedder("model").eval()
    model = ehat.SupernetForEmbedding.from_pretrained("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")

    def loss(queries, documents, **labels):
        first, second = (
            tokenizer(x, padding=True, return_tensors="pt") for x in (queries, documents)
        )
        pair = {f"pair_{key}": second[key] for key in ("input_ids", "attention_mask")}
        return model(**first, **pair, **labels).loss

    sides = [source.preprocess(x) for x in (QUERIES, DOCUMENTS)]
    labels = torch.tensor(SCORES).float()
    assert_close(loss(QUERIES, DOCUMENTS, labels=labels), losses.CoSENTLoss(source)(sides, labels))
    assert_close(loss(QUERIES, DOCUMENTS), losses.MultipleNegativesRankingLoss(source)(sides, None))
    assert loss(QUERIES, DOCUMENTS[:1] * 12) == 0  # a shared document is no negative


@pytest.mark.parametrize(
    ("file", "flags", "metric"),
    [
        ("scored.csv", "--text_columns a b", "spearman"),
        ("squad.json", "", "ndcg_at_10"),
        ("texts.txt", "--importance_examples 8", "source_cosine"),
    ],
)
def test_an_embedders_narrowest_subnet_learns(records, ehat_says, file, flags, metric):
    save_embedder("model")
    data = f"--validation_file {file} {flags if metric == 'spearman' else ''}"
    (before,) = records(f"eval model {data} --space stock --subnet smallest --source_model model")
    command = f"{TRAIN} --train_file {file} {data} {flags} --sampling sandwich --learning_rate 0.01"
    ehat_says(f"{command} --max_steps 30 --eval_steps 30 --save_total_limit 1 --save_steps 10")
    ehat_says(f"{command} --max_steps 40 --eval_steps 40 --resume --eval_smallest 0")
    (after,) = records("eval runs/embed/last --subnet smallest")
    assert after[metric] > before[metric] + 0.1
    ehat_says("export runs/embed/last --subnet smallest --output_dir out")
    ours = [
        row["embedding"]
        for row in records("predict runs/embed/last --subnet smallest --input texts.txt")
    ]
    exported = SentenceTransformer("out", device="cpu")
    assert_close(exported.encode(QUERIES + DOCUMENTS, convert_to_tensor=True), torch.tensor(ours))
    assert exported.max_seq_length == 40


@pytest.mark.usefixtures("clock")
def test_an_embedder_is_profiled_searched_and_averaged(ehat_says):
    save_embedder("model", steps=[{"in_features": 16, "out_features": 6}])
    ehat_says("profile model --space stock --output profile.csv --length 9")
    command = f"{TRAIN} --train_file texts.txt --validation_file texts.txt --save_total_limit 2"
    ehat_says(f"{command} --max_steps 2 --save_steps 1")
    ehat_says("search runs/embed --profile profile.csv --latency_ms 1e5 --output_dir search")
    ehat_says("average runs/embed --last 2 --output_dir mean")
    assert SentenceTransformer("mean", device="cpu").encode(["a"]).shape == (1, 6)


def test_what_an_embedder_cannot_learn_or_be_scored_by(ehat_says):
    save_embedder("model")
    assert "give --source_model" in ehat_says("eval model --validation_file texts.txt", 2)
    said = ehat_says(f"{TRAIN} --train_file squad.json texts.txt --validation_file squad.json", 2)
    assert "must all be texts, all pairs" in said
    command = "eval model --validation_file scored.csv --text_columns a b --label_column grade"
    Path("total.csv").write_text("a,b,score\nsea,sky,1\nTotal,,1\n")
    said = ehat_says("eval model --validation_file total.csv --text_columns a b", 2)
    assert "line 3: a text of the pair is empty" in said
    assert "one column 'grade'" in ehat_says(command, 2)


def test_a_reranker_is_its_cross_encoder_and_learns(records, ehat_says):
    save_stock("plain", "bert", "SequenceClassification", num_labels=1)
    source = CrossEncoder("plain", device="cpu", activation_fn=torch.nn.Identity())
    source.save("model", create_model_card=False)
    pairs = [(query, document) for query in QUERIES for document in DOCUMENTS]
    matrix = source.predict(pairs).reshape(12, 12)
    (before,) = records("eval model --validation_file squad.json --candidates 12")
    assert before["mrr"] == pytest.approx(label_ranking_average_precision_score(np.eye(12), matrix))
    ehat_says("export model --output_dir whole")
    assert_close(CrossEncoder("whole", device="cpu").predict(pairs), matrix.flatten())

    Path("judged.csv").write_text("query,document,label\na,sea,1\na,law,0\nb,sea,TRUE\nb,sky,0\n")
    command = f"{TRAIN} --train_file judged.csv --validation_file judged.csv --sampling sandwich"
    assert "mrr 1.0000" in ehat_says(
        f"{command} --max_steps 40 --eval_steps 40 --learning_rate 0.01"
    )
    ehat_says("export runs/rerank --subnet smallest --output_dir out")
    ours = records("predict runs/rerank --subnet smallest --input judged.csv")
    theirs = CrossEncoder("out", device="cpu").predict([(x["text"], x["text_pair"]) for x in ours])
    assert [row["value"] for row in ours] == pytest.approx(theirs, abs=1e-5)
    assert [row["probability"] > 0.5 for row in ours] == [True, False, True, False]

    Path("graded.csv").write_text("query,document,label\na,sea,3\n")
    assert "line 2: the label 3 is outside 0 to 1" in ehat_says(
        "eval model --validation_file graded.csv", 2
    )


def test_a_rerankers_folder_may_limit_its_length(records):
    save_stock("plain", "bert", "SequenceClassification", num_labels=1)
    CrossEncoder("plain", device="cpu").save("model", create_model_card=False)
    limits = Path("model/sentence_bert_config.json")
    limits.write_text(json.dumps(json.loads(limits.read_text()) | {"max_seq_length": 9}))
    ours = records("predict model --task rerank --input scored.csv --text_columns a b")
    theirs = CrossEncoder("model", device="cpu").predict([*zip(QUERIES, DOCUMENTS, strict=True)])
    assert [row["probability"] for row in ours] == pytest.approx(theirs, abs=1e-6)


def test_an_embedder_in_memory_teaches_itself_also_after_resuming():
    save_embedder("model")
    model = ehat.SupernetForEmbedding.from_pretrained("model")
    options = ehat.RunOptions(train_file="texts.txt", validation_file="texts.txt")
    ehat.train(model, options, ehat.TrainingConfig(output_dir="run", max_steps=1, cpu=True))
    config = ehat.TrainingConfig(output_dir="run", max_steps=2, cpu=True, resume=True)
    assert ehat.train(model, options, config).scores["source_cosine"] > 0.99


def test_a_table_does_not_train_a_language_model(ehat_says):
    save_stock("model", "bert", "MaskedLM")
    files = "--train_file scored.csv --validation_file scored.csv --text_columns a"
    assert "give --task" in ehat_says(f"{TRAIN} {files}", 2)
