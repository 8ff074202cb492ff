"""A compression's three parts of the user's file, and how a model is scored on those held out."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import cast

from torch import Tensor

from ..compressing.lessons import Lessons
from ..compressing.quality import Answer, Quality, labelled_quality, unlabelled_quality
from ..compressing.recipe import Choice
from ..compressing.settings import Target
from ..errors import InputError, notify
from ..exporting.entry_points import entry_points
from ..exporting.onnx_files import in_onnx
from ..files import write_records
from ..models.stack import StackSupernet
from ..spaces import Subnet
from ..tasks.evaluation import joined, plain_forward
from ..tasks.splitting import Split
from ..tasks.task import DevSet
from ..tasks.text_files import read_lines
from ..training.locations import anchored
from ..types import Batch, Record
from .job import Job
from .run import Run
from .scoring import predict
from .sources import IN_MEMORY

_BLOCK_TOKENS, _PROMPT_TOKENS = 512, 64  # of a causal LM: to learn from, and to be timed at
_LEAST_ROWS, _LEAST_BLOCKS = 100, 4


class Material:
    def __init__(self, run: Run, job: Job, split: Split, seed: int) -> None:
        self.run, self.split, self.source = run, split, cast(StackSupernet, run.model)
        if run.task.name == "clm" and not run.has_own_length:
            run.task.max_length = min(_BLOCK_TOKENS, self.source.max_length)
        self.lessons = {
            part: Lessons(run.task.inputs(file, run.tokenizer), self.source, run.tokenizer, seed)
            for part, file in split.files.items()
        }
        if not all(self.lessons.values()):
            raise InputError(f"{split.source} has too few rows with a text")
        self.dev_sets = self._dev_sets(job)

    @property
    def usual_length(self) -> int:
        length = round(self.lessons["training"].mean_length)
        is_prompt = self.run.task.name == "clm"
        return min(length, _PROMPT_TOKENS, self.source.max_length // 2) if is_prompt else length

    def test_tokens(self, most: float) -> float:
        """All that have labels, and else enough rows to mean something."""
        lessons = self.lessons["testing"]
        if dev := self.dev_sets.get("testing"):
            return len(dev.data) * lessons.mean_length
        least = _LEAST_BLOCKS if self.source.predicts_words else _LEAST_ROWS
        return min(max(lessons.rows_in(most), least), len(lessons)) * lessons.mean_length

    def quality(self, choice: Choice, part: str, target: Target, most_tokens: float) -> Quality:
        """A quantised model scales a whole batch, so it is scored in those that it will serve."""
        source, lessons = self.source, self.lessons[part]
        theirs = _answer(source, source.full_subnet, False)
        ours = _answer(*choice.parts, bool(target.quantize))
        size = target.batch_size if target.quantize else lessons.rows_in(_BLOCK_TOKENS)
        if dev := self.dev_sets.get(part):
            return labelled_quality(source, theirs, ours, dev, self.run.collate, size)
        batches = lessons.batches(self.test_tokens(most_tokens), size * lessons.mean_length)
        return unlabelled_quality(source, theirs, ours, batches)

    def notes(self, source_name: str) -> Record:
        """What the other commands need to score the run's subnets."""
        options, validation = self.run.options, self.split.files["validation"]
        notes = asdict(options) | {"train_file": (), "validation_file": str(validation)}
        del notes["space"]
        if options.task == "embed":
            notes["source_model"] = None if Path(source_name).name == IN_MEMORY else source_name
        elif not self.dev_sets and options.task not in ("clm", "mlm", "rerank"):
            notes |= self._labelled_by_the_source(validation)
        return anchored(notes)

    def _dev_sets(self, job: Job) -> dict[str, DevSet]:
        """Labels that nobody has named may be for something else. Those of a multi-label model
        may lie in a column each, which only its task can tell."""
        task, config, found = self.run.task, self.source.config, {}
        if not job.has_labels and task.name != "multilabel":
            return {}
        options, problem = task.options, config.problem_type
        try:
            for part in "validation", "testing":
                task.options = replace(options, validation_file=str(self.split.files[part]))
                with self.split.blaming_the_source():
                    found[part] = next(iter(task.dev_sets(self.run.tokenizer).values()))
        except InputError as error:
            if job.needs_labels:
                raise
            if job.has_labels:
                notify(f"the labels are not used, so quality is agreement with the source: {error}")
            return {}
        finally:
            task.options, config.problem_type = options, problem  # a reranker's task sets its own
        return found

    def _labelled_by_the_source(self, file: Path) -> Record:
        """A classifier's answers stand in for labels. Other heads need the user's own."""
        if self.run.task.name not in ("text", "multilabel"):
            return {"validation_file": None}
        if file.suffix.lower() == ".txt":  # where the other parts' lines are blank
            lines = filter(None, read_lines(file))
            write_records(file := file.with_suffix(".jsonl"), ({"text": own} for own in lines))
        found = [dict(own) for own in predict(self.run, file)]
        texts = [key for key in ("text", "text_pair") if key in found[0]]
        label = next(key for key in ("value", "label", "labels") if key in found[0])
        labelled = file.with_name("labelled-by-the-source.jsonl")
        write_records(labelled, ({key: own[key] for key in (*texts, label)} for own in found))
        columns = {"text_columns": texts, "label_column": label, "label_columns": ()}
        return {"validation_file": str(labelled), **columns}


def _answer(model: StackSupernet, subnet: Subnet, quantised: bool) -> Answer:
    if quantised:
        small = model.get_active_subnet(subnet).cpu().eval()
        (call,) = in_onnx(entry_points(small.plain_model(), small), ["model"], small, True).values()
        return lambda batch: joined([*call(batch)])

    def answer(batch: Batch) -> Tensor:
        inputs = {key: x for key, x in batch.items() if key not in model.label_names}
        return joined([*plain_forward(model, None)(inputs, subnet).values()]).float().cpu()

    return answer
