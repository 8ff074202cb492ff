"""What a competent user would do to T5 in plain transformers, in as many minutes: drop decoder
layers, and distil on the model's own translations (Shleifer and Rush, 2020).

The depth is the largest that is measured to be within 3% of the speed, and the pattern the best of
the usual ones after a short trial. The encoder and the table stay frozen, so the outputs of the
encoder and of the teacher are computed once.
"""

import copy
import random
import time
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from ehat.iteration import batched
from ehat.training.launch import has_bf16

from ..compress_study.peer import distil, epochs, patterns
from .serving import PREFIX, T5, load, one_translation, speedup, translations

_BATCH, _HELD_OUT, _SAME_SPEED, _TRIAL_STEPS, _WRITING_SHARE, _RATE = 32, 4, 0.97, 15, 0.2, 1e-3


def with_decoder_layers(source: nn.Module, layers: list[int]) -> nn.Module:
    config = copy.deepcopy(source.config)
    config.num_decoder_layers = len(layers)
    model = type(source)(config).eval()
    model.load_state_dict(source.state_dict(), strict=False)  # with the first layer's bias
    for block, layer in zip(model.decoder.block, layers, strict=True):
        block.load_state_dict(source.decoder.block[layer].state_dict(), strict=False)
    model.requires_grad_(False).decoder.block.requires_grad_()
    model.decoder.final_layer_norm.requires_grad_()
    model.kept_layers = layers
    return model


class Teacher:
    """Gives `distil` its losses, on as many sources as it can translate in so many seconds."""

    def __init__(self, source: nn.Module, texts: list[str], seconds: float) -> None:
        self._source, self._kept, self.batches = source, {}, []
        tokenizer, end = (
            transformers.AutoTokenizer.from_pretrained(T5),
            time.perf_counter() + seconds,
        )
        for some in batched(random.Random(0).sample(texts, len(texts)), 1024):
            pairs = sorted(
                zip(translations(source, some), some, strict=True), key=lambda x: len(x[0])
            )
            for rows in batched(pairs, _BATCH):
                sources = [PREFIX + text for _, text in rows]
                labels = nn.utils.rnn.pad_sequence([torch.tensor(x) for x, _ in rows], True, -100)
                self.batches.append((tokenizer(sources, padding=True, return_tensors="pt"), labels))
            if time.perf_counter() > end:
                break
        random.Random(0).shuffle(self.batches)

    @torch.autocast("cpu", torch.bfloat16, enabled=has_bf16(cpu=True))
    def losses(self, student: nn.Module, number: int) -> tuple[Tensor, Tensor]:
        (batch, labels), source = self.batches[number], self._source

        def states(model: nn.Module, memory: Tensor) -> Tensor:
            ids, mask = source._shift_right(labels), batch["attention_mask"]
            read = {"encoder_hidden_states": memory, "encoder_attention_mask": mask}
            x = model.decoder(ids, **read, use_cache=False)[0]
            return x[labels != -100] * source.config.d_model**-0.5

        if number not in self._kept:
            with torch.no_grad():
                memory = source.encoder(**batch)[0]
                self._kept[number] = memory, states(source, memory)
        memory, theirs = self._kept[number]
        logs = (
            student.lm_head(x).float().log_softmax(1) for x in (states(student, memory), theirs)
        )
        return F.kl_div(*logs, reduction="batchmean", log_target=True), torch.zeros(())

    @torch.no_grad()
    def held_out_loss(self, student: nn.Module) -> float:
        return sum(float(self.losses(student, n)[0]) for n in range(_HELD_OUT))


def run(texts: list[str], target: float, minutes: float, folder: Path) -> dict[str, object]:
    deadline, source = time.perf_counter() + 60 * minutes, load(T5)
    whole = source.config.num_decoder_layers

    def is_fast_enough(depth: int) -> bool:
        calls = map(one_translation, (source, with_decoder_layers(source, [*range(depth)])))
        return speedup(*calls, seconds=3) >= _SAME_SPEED * target

    depth = next(filter(is_fast_enough, range(int(whole / target), 0, -1)))
    teacher = Teacher(source, texts, _WRITING_SHARE * 60 * minutes)
    trained = range(_HELD_OUT, len(teacher.batches))
    rivals = [with_decoder_layers(source, layers) for layers in patterns(whole, depth)]
    for rival in rivals:
        distil(rival, teacher, epochs(trained), _RATE, 0, _TRIAL_STEPS)
    student = min(rivals, key=teacher.held_out_loss)
    updates = distil(student, teacher, epochs(trained), _RATE, deadline - time.perf_counter())
    student.save_pretrained(folder)
    return {"export": str(folder), "shape": f"layers {student.kept_layers}", "updates": updates}
