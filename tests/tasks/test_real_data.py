"""Each task trains on its real files, and its scores follow from `ehat predict`'s answers and from
labels that are read here by other means."""

import csv
import json
from xml.etree import ElementTree

import pytest
from scipy import stats
from sklearn.metrics import accuracy_score, f1_score, matthews_corrcoef

from ehat.cli import main
from ehat.tasks.glue import LAYOUTS

GLUE_ROWS = {
    "cola": (8551, 1043),
    "sst2": (67349, 872),
    "mrpc": (3668, 408),
    "stsb": (5749, 1500),
    "qqp": (2000, 500),
    "mnli": (2000, 500),
    "qnli": (2000, 500),
    "rte": (2490, 277),
    "wnli": (635, 71),
}


@pytest.fixture
def run(small_bert, tmp_path, capsys):
    class Run:
        def __init__(self, task, flags):
            common = f"--model_name_or_path {small_bert} --output_dir {tmp_path} --cpu --space full"
            recipe = (
                "--max_steps 20 --warmup_steps 0 --learning_rate 5e-4 --per_gpu_train_batch_size 16"
            )
            assert main(f"train --task {task} {common} {recipe} {flags}".split()) == 0
            self.folder, self.said = tmp_path / task, capsys.readouterr().out
            self.results = json.loads((self.folder / "results.json").read_text())
            self.scores = self.results["best"]

        def printed(self, command, *flags):
            assert main([command, str(self.folder), "--cpu", *map(str, flags)]) == 0
            return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

        def assert_scores(self, expected):
            assert {key: self.scores[key] for key in expected} == pytest.approx(expected, abs=1e-6)

    return Run


@pytest.mark.parametrize("task", GLUE_ROWS)
def test_glue(run, shared, task):
    folder, classes = shared(f"data/glue/{LAYOUTS[task].folder}"), LAYOUTS[task].classes
    trained = run(task, f"--data_dir {folder.parent}")
    assert f"train.tsv: {GLUE_ROWS[task][0]} examples" in trained.said
    for file in folder.glob("dev*.tsv"):
        with file.open(encoding="utf-8-sig") as lines:
            rows = list(csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))
        labels = [row[{"cola": 1, "mrpc": 0}.get(task, -1)] for row in rows[task != "cola" :]]
        answers = trained.printed("predict", "--input", file)
        assert len(answers) == len(labels) == GLUE_ROWS[task][1]
        if task == "stsb":
            pair = list(map(float, labels)), [answer["value"] for answer in answers]
            expected = {"pearson": stats.pearsonr(*pair)[0], "spearman": stats.spearmanr(*pair)[0]}
        else:
            numbers = [int(label) if label.isdigit() else classes.index(label) for label in labels]
            pair = numbers, [classes.index(answer["label"]) for answer in answers]
            suffix = "_mismatched" if "mis" in file.name else ""
            expected = {f"accuracy{suffix}": accuracy_score(*pair)}
            if task in ("mrpc", "qqp"):
                expected["f1"] = f1_score(*pair)
            if task == "cola":
                expected = {"matthews_correlation": matthews_corrcoef(*pair)}
        trained.assert_scores(expected)


@pytest.mark.parametrize(
    ("task", "target"), [("assin", "both"), ("assin2", "entailment"), ("assin2", "similarity")]
)
def test_assin(run, shared, task, target):
    folder, pairs, answers, expected = shared("data/assin"), [], [], {}
    trained = run(task, f"--data_dir {folder} --assin_target {target}")
    for file in sorted(folder.glob(f"{task}-*dev.xml")):
        pairs += [pair.attrib for pair in ElementTree.parse(file).getroot()]
        answers += trained.printed("predict", "--input", file)
    assert len(answers) == {"assin": 1000, "assin2": 500}[task]
    if target != "similarity":
        labels = [pair["entailment"] for pair in pairs], [answer["label"] for answer in answers]
        expected |= {"accuracy": accuracy_score(*labels), "f1": f1_score(*labels, average="macro")}
    if target != "entailment":
        values = [float(pair["similarity"]) for pair in pairs], [a["value"] for a in answers]
        expected["pearson"] = stats.pearsonr(*values)[0]
    trained.assert_scores(expected)


@pytest.mark.parametrize(("task", "name"), [("squad", "xquad.en"), ("squad_v2", "dev-v2.0-half")])
def test_squad(run, shared, official_squad, tmp_path, task, name):
    articles = json.loads(shared(f"data/squad/{name}.json").read_bytes())["data"]
    for stem, part in ("dev", articles[:1]), ("train", articles[1:4]):
        (tmp_path / f"{stem}.json").write_text(json.dumps({"data": part}))
    trained = run(task, f"--data_dir {tmp_path} --max_seq_length 128")
    answers = {
        a["id"]: a["answer"] for a in trained.printed("predict", "--input", tmp_path / "dev.json")
    }
    questions = [
        question for paragraph in articles[0]["paragraphs"] for question in paragraph["qas"]
    ]
    references = [[answer["text"] for answer in question["answers"]] for question in questions]
    for key, value in official_squad([answers[q["id"]] for q in questions], references).items():
        assert trained.scores[key] == pytest.approx(value, rel=1e-5)  # it sums in 32 bits
    trained.assert_scores({"f1": trained.printed("eval")[0]["f1"]})


def test_masked_lm(run, shared, small_bert, tmp_path):
    wiki, captions = shared("data/wikitext-2"), shared("data/multi30k/train.en")
    (tmp_path / "dev.txt").write_text((wiki / "valid.txt").read_text("utf-8")[:30_000], "utf-8")
    corpora = f"--train_file {wiki}/test.txt {captions} --corpus_weights 3 1"
    corpora += f" --validation_file {tmp_path}/dev.txt"
    trained = run("mlm", corpora)
    assert trained.results["seen"]["test.txt"]["examples"] == pytest.approx(240, abs=25)
    trained.assert_scores({"perplexity": trained.printed("eval")[0]["perplexity"]})
    (tmp_path / "gaps.txt").write_text("A man in a [MASK] shirt [MASK]\n\nNo gap.\n")
    answers = trained.printed("predict", "--input", tmp_path / "gaps.txt")
    assert [len(answer["fills"]) for answer in answers] == [2, 0, 0]
    before = run("mlm", f"{corpora} --learning_rate 0 --max_steps 1 --overwrite")
    assert trained.scores["loss"] < before.scores["loss"] - 0.3
