import json
import shlex
import sys

import pytest
import torch
import transformers

import ehat
from ehat.cli import main

from ..support.models import tiny_model, tiny_tokenizer
from ..support.runs import ROOT, assert_identical, logged, weights_in

HEADER = "Quality\t#1 ID\t#2 ID\t#1 String\t#2 String\n"
ROWS = '1\t1\t2\t" a b\tb a\n0\t3\t4\t=c\ta " c\n'


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "glue" / "MRPC"
    folder.mkdir(parents=True)
    (folder / "train.tsv").write_text(HEADER + ROWS * 3)
    (folder / "dev.tsv").write_text(HEADER + ROWS)
    return folder


@pytest.fixture
def command(tmp_path, data):
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    tiny_model(num_labels=3).save_pretrained(tmp_path / "model")
    flags = {"data_dir": data, "model_name_or_path": tmp_path / "model", "output_dir": tmp_path}
    return ["train", "--cpu", "--max-seq-length=16", *(f"--{k}={v}" for k, v in flags.items())]


def results_in(run):
    return json.loads((run / "results.json").read_text())


def test_train_with_flags_from_a_file(command, tmp_path, capsys):
    (tmp_path / "recipe.yaml").write_text(
        "num-epochs: 9\nlearning_rate: 1e-3\nmixed_precision: no\n"
    )
    assert main([*command, "--config", str(tmp_path / "recipe.yaml"), "--num_epochs", "2"]) == 0
    assert "new weights: classifier.bias, classifier.weight" in capsys.readouterr().out
    run = tmp_path / "mrpc"
    settings, results = (json.loads((run / f).read_text()) for f in ("run.json", "results.json"))
    assert (settings["task"], settings["learning_rate"], results["steps"]) == ("mrpc", 1e-3, 2)
    assert {"accuracy", "f1"} <= results["best"].keys()
    model = ehat.SupernetForSequenceClassification.from_pretrained(run / "best")
    assert model.config.id2label == {0: "not_equivalent", 1: "equivalent"}
    assert transformers.AutoTokenizer.from_pretrained(run / "best")("b")["input_ids"] == [2, 6, 3]


def test_the_defaults_are_the_original_recipe():
    config = ehat.TrainingConfig()
    assert (config.learning_rate, config.warmup_steps, config.num_epochs) == (2e-5, 100, 5)
    assert (config.adam_epsilon, config.weight_decay, config.max_grad_norm) == (1e-6, 0, 0)
    assert (config.per_gpu_train_batch_size, config.max_seq_length) == (32, 128)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data_dir nowhere", "cannot read nowhere/train.tsv"),
        ("--space ehat", "the hidden size is 768, but the supernet's is only 24"),
        ("--max_seq_length 17", "max_seq_length is 17, but the model takes 16"),
        ("--learning_rate -1", "learning_rate must be finite and at least 0, not -1"),
        ("--backend cpu:mmx", "the cpu:mmx back end cannot run here"),
        ("--model_name_or_path /no/such/model", "cannot load the model /no/such/model"),
        ("--mixed_precision fp16", "fp16 needs a GPU"),
        ("--space full --limit_subtransformer_choices 1", "both choose the search space"),
        ("--subnet_files nowhere.json", "cannot read nowhere.json"),
        ("--save_hook no-such-program", "does not start with a program"),
        ("--teacher {model}", "model has 3 outputs, but mrpc needs 2"),
    ],
)
def test_user_errors_print_one_message(command, tmp_path, capsys, flags, message):
    assert main(command + flags.format(model=tmp_path / "model").split()) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "mrpc").exists()


def test_a_model_without_its_tokenizer(command, tmp_path, capsys):
    tiny_model().save_pretrained(tmp_path / "bare")
    assert main([*command, "--model_name_or_path", str(tmp_path / "bare")]) == 2
    assert "tokenizer" in capsys.readouterr().err


ORIGINAL_FLAGS = """--task mrpc --use_pretrained_supertransformer 1 --per_gpu_train_batch_size 32
--per_gpu_eval_batch_size 64 --early_stopping_patience 5 --limit_subtransformer_choices 0
--eval_random_subtransformers 0 --train_subtransformers_from_scratch 0 --learning_rate 2e-5
--gradient_accumulation_steps 1 --num_epochs 5.0 --fp16 1 --seed 42"""


def test_the_original_flags_are_those_of_their_example(command, tmp_path, capsys):
    command = [*command, f"--config={ROOT}/examples/original.yaml", "--space=default"]
    assert main(command) == 0
    assert "no better than a constant answer" in capsys.readouterr().out
    assert main([*command, *ORIGINAL_FLAGS.split(), f"--output_dir={tmp_path}/spelled"]) == 0
    assert_identical(weights_in(tmp_path / "mrpc"), weights_in(tmp_path / "spelled" / "mrpc"))


def test_random_weights_and_limited_choices(command, tmp_path):
    flags = "--use_pretrained_supertransformer 0 --limit_subtransformer_choices 1 --max_steps 1"
    assert main(command + flags.split()) == 0
    assert weights_in(tmp_path / "mrpc")["bert.pooler.dense.weight"].std() < 0.03
    assert ehat.SearchSpace.load(tmp_path / "mrpc" / "space.json").num_heads == (3, 4)


def test_the_recommended_recipe_runs(command, tmp_path, pytestconfig):
    recipe = ["--config", str(pytestconfig.rootpath / "examples" / "mrpc.yaml")]
    assert main([*command, *recipe, "--full_size_steps", "2"]) == 0
    assert results_in(tmp_path / "mrpc")["metric"] == "accuracy_mean"


def test_a_pytorch_model_bin_without_other_files(command, tmp_path):
    model = tiny_model(hidden_size=64, num_attention_heads=1)
    (file := tmp_path / "old" / "pytorch_model.bin").parent.mkdir()
    torch.save({f"module.{name}": x for name, x in model.state_dict().items()}, file)
    flags = f"--model_name_or_path {file} --tokenizer_name {tmp_path}/model --learning_rate 0"
    assert main([*command, *flags.split(), "--space=full"]) == 0
    assert_identical(weights_in(tmp_path / "mrpc"), dict(model.state_dict()))


def test_the_three_workflows(command, tmp_path, capsys):
    ehat.Subnet(12, [3], [7]).save(tmp_path / "mine.json")
    flags = "--num_epochs 2 --eval_random_subtransformers 1 --train_subtransformers_from_scratch 1 "
    flags += f"--finetune_subnets 2 --subnet_files {tmp_path}/mine.json --finetune_epochs 1"
    assert main([*command, *flags.split(), "--best_metrics", "loss"]) == 0
    run = tmp_path / "mrpc"
    assert [len(record["subnets"]) for record in logged(run, "subnets")] == [25, 25]
    assert (run / "random-subnets.png").read_bytes().startswith(b"\x89PNG")
    table = results_in(run)["comparison"]
    assert len(table["subnets"]) == len(table["rank_correlations"]) == 3
    assert "inherited   finetuned   standalone" in capsys.readouterr().out
    assert len((run / "comparison.csv").read_text().splitlines()) == 4

    assert main(["eval", str(run), "--cpu", "--subnet", str(tmp_path / "mine.json")]) == 0
    loss = json.loads(capsys.readouterr().out)["loss"]
    assert loss == pytest.approx(table["subnets"][0]["inherited"])


def test_resume_needs_no_flags_again_and_names_a_difference(command, tmp_path, capsys):
    assert main([*command, "--max_steps=2", "--learning_rate=0.01", "--space=dynabert"]) == 0
    assert main(command) == 2
    assert "continue it with --resume" in capsys.readouterr().err
    again = ["train", "--resume", f"--output_dir={tmp_path}"]
    assert main([*again, "--learning_rate=0.5"]) == 2
    assert "learning_rate was 0.01, but is now 0.5" in capsys.readouterr().err
    (tmp_path / "model").rename(tmp_path / "gone")
    assert main([*again, "--num_epochs=3"]) == 0
    results = results_in(tmp_path / "mrpc")
    assert (results["resumed_from_step"], results["steps"]) == (2, 3)


def test_a_run_starts_or_teaches_another_but_not_its_replacement(command, tmp_path, capsys):
    assert main(command) == 0
    run, elsewhere = tmp_path / "mrpc", f"--output_dir={tmp_path}/next"
    assert main([*command, f"--teacher={run}", "--overwrite"]) == 2
    assert "would be replaced" in capsys.readouterr().err
    start = f"--model_name_or_path={run}", f"--teacher={run}", "--learning_rate=0"
    assert main([*command, elsewhere, *start]) == 0
    assert_identical(weights_in(tmp_path / "next" / "mrpc"), weights_in(run, "best"))


def test_the_save_hook_is_a_command_that_may_fail(command, tmp_path, capsys):
    program = "import sys; open(sys.argv[1] + '/../hooked', 'a').write('x'); sys.exit(3)"
    assert (
        main(
            [*command, "--num_epochs=5", "--save_hook", shlex.join([sys.executable, "-c", program])]
        )
        == 0
    )
    assert (tmp_path / "mrpc" / "hooked").read_text() == "x" * 5
    assert "status 3" in capsys.readouterr().err


def test_eval_and_predict(command, tmp_path, data, capsys):
    assert main([*command, "--space=dynabert"]) == 0
    run, table = str(tmp_path / "mrpc"), tmp_path / "out.csv"
    capsys.readouterr()
    assert main(["eval", run, "--cpu"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["loss"] == results_in(tmp_path / "mrpc")["best"]["loss"]
    assert f"Loaded {run}/best" in printed.err
    assert main(["eval", f"{run}/last", "--samples=99", f"--output={table}"]) == 0
    assert len(table.read_text().splitlines()) == 1 + 8

    rows = ["predict", run, "--subnet=smallest", f"--input={data}/dev.tsv", f"--output={table}"]
    assert main(rows) == 0
    header, _, second = table.read_text().splitlines()
    assert header == "text,text_pair,label,probability" and second.startswith("'=c,")
    (data / "dev.tsv").write_text(HEADER + ROWS + "1\n")
    assert main(rows) == 2
    assert table.read_text().splitlines()[2] == second


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval {tmp}/nowhere", "there is no run or model at"),
        ("eval {tmp}/glue", "holds no weights"),
        ("eval {tmp}/model", "the task text needs --validation_file"),
        ("eval {tmp}/model --task mrpc --max_seq_length 9", "has 3 outputs, but mrpc needs 2"),
        ("eval {tmp}/model --task squad", "is not trained for squad: it lacks qa_outputs"),
        ("predict {tmp}/model --input a --output a", "would replace the input"),
        ("predict {tmp}/model --input a --output no/b", "in a folder that exists"),
    ],
)
def test_errors_of_eval_and_predict(command, tmp_path, capsys, arguments, message):
    assert main(arguments.format(tmp=tmp_path).split()) == 2
    assert message in capsys.readouterr().err
