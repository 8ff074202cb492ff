import pytest


@pytest.fixture
def local_hub(tmp_path, monkeypatch):
    """Writes splits in the layout of a data set on the hub, and returns the path to load."""
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def write(subset, **splits):
        for split, rows in splits.items():
            datasets.Dataset.from_list(rows).to_parquet(tmp_path / "hub" / f"{split}.parquet")
        files = "".join(f"  - {{split: {split}, path: {split}.parquet}}\n" for split in splits)
        card = f"---\nconfigs:\n- config_name: {subset}\n  data_files:\n{files}---\n"
        (tmp_path / "hub" / "README.md").write_text(card)
        return str(tmp_path / "hub")

    return write


@pytest.fixture
def official_squad():
    """Another implementation of SQuAD's rules, for answers and each one's references."""
    text = pytest.importorskip("torchmetrics.functional.text")

    def score(answers, references):
        predicted = [{"id": str(i), "prediction_text": answer} for i, answer in enumerate(answers)]
        right = [{"id": str(i), "answers": {"text": x or [""]}} for i, x in enumerate(references)]
        return {key: float(value) for key, value in text.squad(predicted, right).items()}

    return score
