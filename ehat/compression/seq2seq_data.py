"""An encoder-decoder's compression data: sources, for which the model writes its own targets."""

from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Any, cast

from ..distillation.written_targets import with_written_targets
from ..exporting.entry_points import entry_points
from ..exporting.onnx_files import in_onnx
from ..exporting.seq2seq_graphs import GRAPHS, generate_on
from ..models.decoding.batches import generate_all
from ..models.heads.seq2seq import SupernetForSeq2SeqLM
from ..models.supernet import Supernet
from ..tasks.seq2seq import Seq2Seq
from ..training.checkpoints.resuming import fingerprint
from ..types import Record
from .data import CompressionData
from .quality import Quality
from .settings import Target
from .state import CompressionState
from .text_quality import TextScorer, Write

_BATCH_TOKENS = 2048  # of the sources, for all beams
_PASSES = 2  # that writing a text costs for each beam, over reading it
_LEAST_ROWS = 8


class Seq2SeqData(CompressionData):
    """The user's targets only score the result. It learns from the source's, which are easier to
    imitate, and which every row can have."""

    source: SupernetForSeq2SeqLM

    def __init__(self, *arguments: Any, num_beams: int | None) -> None:
        super().__init__(*arguments)
        self._beams = num_beams or self.source.usual_beams
        self._text_scorers = dict[str, TextScorer]()

    def add_targets(self, part: str, state: CompressionState, seconds: float) -> None:
        examples = self.examples[part]
        if not (file := state.claimed(f"targets-{part}.json")).exists():
            state.announce(f"Writing targets for {part}")
            examples = examples.with_new_tokens_early() if part == "training" else examples
        self.examples[part] = with_written_targets(examples, self.source, file, seconds)

    @property
    def new_tokens(self) -> int:
        return round(fmean(self._target_lengths))

    @property
    def _target_lengths(self) -> list[int]:
        examples = self.examples["validation"]
        return [len(examples[row]["labels"]) for row in range(len(examples))]

    def rows_to_score(self, part: str, most_tokens: float) -> int:
        if dev := self._dev_sets[part]:
            return len(dev.data)
        rows = self.examples[part].rows_in(most_tokens / (_PASSES * self._beams))
        return min(max(rows, _LEAST_ROWS), len(self.examples[part]))

    def test_fingerprint(self, most_tokens: float) -> str:
        return self._text_scorer("testing", most_tokens).fingerprint

    def plain_quality(self, model: Supernet, most_tokens: float) -> Quality:
        """A quick fit may never end its texts, so they stop well after the source's longest."""
        scorer, longest = self._text_scorer("testing", most_tokens), max(self._target_lengths)
        limit = getattr(self.source.generation_config, "max_length", None) or 2 * longest
        return scorer(self._writer(model, max_length=min(2 * longest, limit)), is_quick=True)

    def quality(self, model: Supernet, part: str, target: Target, most_tokens: float) -> Quality:
        served_batch = target.batch_size if target.quantize else None
        return self._text_scorer(part, most_tokens)(self._writer(model, served_batch))

    def _text_scorer(self, part: str, most_tokens: float) -> TextScorer:
        if part not in self._text_scorers:
            data = dev.data if (dev := self._dev_sets[part]) else self.examples[part]
            rows = [data[row] for row in range(self.rows_to_score(part, most_tokens))]
            prompts, references, share = [[*row["input_ids"]] for row in rows], None, 1.0
            if dev:
                with self._reading(part):
                    references = cast(Seq2Seq, self.run.task).references()
                share = sum(len(row["labels"]) for row in rows) / sum(map(len, prompts))
            source, digest = self._writer(self.source), fingerprint(rows, self.source)
            self._text_scorers[part] = TextScorer(source, prompts, digest, references, share)
        return self._text_scorers[part]

    def _writer(self, model: Supernet, quantised_batch: int | None = None, **limit: int) -> Write:
        """Writes as the model will be served. Quantising scales each batch, so its size counts."""
        assert isinstance(model, SupernetForSeq2SeqLM)
        generate, size = (
            model.generate,
            self.examples["testing"].rows_in(_BATCH_TOKENS / self._beams),
        )
        if quantised_batch:
            model = model.extract(model.full_subnet, shares_embedding=True).cpu().eval()
            calls = in_onnx(entry_points(model.hf_model(), model), GRAPHS, model, quantised=True)
            generate, size = partial(generate_on, calls, model), quantised_batch
        decoding: Record = {
            "num_beams": self._beams,
            "do_sample": False,
            "num_return_sequences": 1,
            **limit,
        }

        def write(prompts: Sequence[Sequence[int]]) -> list[str]:
            outputs = generate_all(partial(generate, **decoding), prompts, size, model.device)
            return [self.run.task.decode_result(ids, self.run.tokenizer) for ids in outputs]

        return write
