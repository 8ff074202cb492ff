"""Asks how well inherited weights rank subnets, by fine-tuning them and by training them alone."""

import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from ..errors import InputError, say
from ..models.supernet import Supernet
from ..ranks import Ranks
from ..spaces import Architecture
from ..storage.files import read_settings, write_json, write_records
from ..types import Record
from .config import LAST, TrainingConfig

DEFAULT_EPOCHS = 10.0
COLUMNS = ("inherited", "finetuned", "standalone")


class SubnetTrainer(Protocol):
    def evaluate(self) -> dict[str, float]: ...
    def train(self) -> Record: ...


def compare(
    subnets: Sequence[Architecture],
    *,
    model_class: type[Supernet],
    config: TrainingConfig,
    make_trainer: Callable[[Supernet, TrainingConfig], SubnetTrainer],
    ranks: Ranks,
    finetune: bool,
    untrained: Supernet | None,
    epochs: float | None,
) -> Record:
    """Does the work of `Trainer.compare_subnets`, and writes its table into the run's folder."""
    run = Path(config.output_dir)
    if not (run / "results.json").exists():
        raise InputError(f"{run} has no finished run whose subnets could be compared")
    results = read_settings(run / "results.json")
    supernet = model_class.from_pretrained(run / "best")
    for subnet in subnets:
        subnet.check_fits(supernet.full_subnet)
    metric = results["metric"].removesuffix("_mean").removesuffix("_smallest")

    def trainer_of(source: Supernet, subnet: Architecture, folder: Path) -> SubnetTrainer:
        settings = _config_for_one_subnet(config, folder, metric, epochs)
        return make_trainer(source.get_active_subnet(subnet), settings)

    rows = []
    for number, subnet in enumerate(dict.fromkeys(subnets), 1):
        name = hashlib.blake2b(json.dumps(subnet.to_dict()).encode(), digest_size=4).hexdigest()
        say(f"Subnet {number} of {len(subnets)}, in subnets/{name}: {subnet}")
        folder = run / "subnets" / name
        tuner = trainer_of(supernet, subnet, folder / f"finetuned-{results['best']['step']}")
        row: Record = {"name": name, "subnet": subnet.to_dict()}
        row["parameters"] = supernet.count_parameters(subnet)
        row["inherited"] = tuner.evaluate()[metric]
        if finetune:
            row["finetuned"] = tuner.train()["best"][metric]
        if untrained is not None:
            alone = trainer_of(untrained, subnet, folder / "standalone")
            row["standalone"] = alone.train()["best"][metric]
        rows.append(row)

    table = {"metric": metric, "subnets": rows, "rank_correlations": _rank_correlations(rows)}

    def write() -> None:
        write_records(run / "comparison.csv", rows)
        write_json(run / "results.json", results | {"comparison": table})

    ranks.on_main(write)
    return table


def _config_for_one_subnet(
    config: TrainingConfig, folder: Path, metric: str, epochs: float | None
) -> TrainingConfig:
    return replace(
        config,
        output_dir=str(folder),
        resume=LAST if (folder / LAST).exists() or config.resume else None,
        num_epochs=DEFAULT_EPOCHS if epochs is None else epochs,
        max_steps=config.max_steps if epochs is None else 0,
        best_metrics=[metric],
        sampling="uniform",
        random_subnets=1,
        full_size_steps=0,
        importance_examples=0,
        distill=False,
        eval_smallest=False,
        eval_random_subtransformers=False,
    )


def _rank_correlations(rows: list[Record]) -> dict[str, float | None]:
    """Spearman's correlation of each pair of columns, or None where all subnets score the same."""
    from scipy import stats

    columns = {name: [row[name] for row in rows] for name in COLUMNS if rows and name in rows[0]}
    correlations = {}
    for (first, x), (second, y) in itertools.combinations(columns.items(), 2):
        both_vary = min(len({*x}), len({*y})) > 1
        correlations[f"{first}-{second}"] = float(stats.spearmanr(x, y)[0]) if both_vary else None
    return correlations
