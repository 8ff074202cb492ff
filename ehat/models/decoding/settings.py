"""How to decode. Each field is a keyword of `model.generate` and a flag of `ehat generate`."""

from dataclasses import dataclass

from ...errors import InputError
from ...settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class GenerationSettings(Settings):
    max_new_tokens: int | None = setting(None, "with the end token; 50, or with an encoder 200", 1)
    min_new_tokens: int = setting(0, "tokens before the end token may come", 0)
    num_beams: int = setting(1, "1 is greedy", 1, 256)
    num_return_sequences: int = setting(1, "the best beams to return", 1)
    length_penalty: float = setting(1.0, "a score is the log-probability over length^this", -16, 16)
    do_sample: bool = setting(False, "draw each token at random")
    temperature: float = setting(1.0, "in sampling, divides the logits", 1e-4)
    top_k: int = setting(0, "in sampling, keep only this many tokens; 0 is off", 0)
    top_p: float = setting(1.0, "in sampling, keep the likeliest tokens up to this mass", 0, 1)
    repetition_penalty: float = setting(
        1.0, "shrinks the score of each token so far; 1 is off", 0.01
    )
    no_repeat_ngram_size: int = setting(0, "no run of so many tokens may come twice; 0 is off", 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.do_sample and self.num_beams > 1:
            raise InputError(f"do_sample takes 1 beam, but num_beams is {self.num_beams}")
        if not self.do_sample and (self.temperature, self.top_k, self.top_p) != (1, 0, 1):
            raise InputError("temperature, top_k and top_p have no effect without do_sample")
        if self.num_return_sequences > self.num_beams:
            raise InputError(f"num_return_sequences must be at most num_beams, {self.num_beams}")
