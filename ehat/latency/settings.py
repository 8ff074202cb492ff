"""What a latency is measured on. Each field is also a flag."""

from dataclasses import dataclass

from ..errors import InputError
from ..limits import MAX_SUBNETS
from ..settings import Settings, setting

_RUNTIMES = ("ehat", "torch", "onnx")


@dataclass(frozen=True, kw_only=True)
class TimingSettings(Settings):
    """The runtime and the inputs that a latency is measured with."""

    runtime: str = setting(
        "torch", "what will run the model; torch and onnx run its export", choices=_RUNTIMES
    )
    batch_size: int = setting(1, "sequences in one call", 1, 4096)
    length: int | None = setting(
        None, "tokens of the input; by default the run's, or 30 before a decoder", 1
    )
    new_tokens: int | None = setting(
        None, "decoding steps; by default 30, or after an encoder its length", 1
    )
    num_beams: int | None = setting(
        None, "rows of a step; by default an encoder-decoder's own, else 1", 1, 256
    )
    dtype: str = setting("fp32", "of the weights", choices=("fp32", "bf16", "fp16", "int8"))
    threads: int | None = setting(None, "by default as many as torch uses", 1, 1024)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.runtime == "onnx" and self.dtype not in ("fp32", "int8"):
            raise InputError(f"ONNX files are exported in fp32 or int8, not {self.dtype}")
        if self.runtime != "onnx" and self.dtype == "int8":
            raise InputError("only the runtime onnx has int8")


@dataclass(frozen=True, kw_only=True)
class TimingOptions(TimingSettings):
    """The timing's settings, plus how much is timed, on which a latency does not depend."""

    samples: int = setting(100, "subnets to profile", 1, MAX_SUBNETS)
    repeats: int = setting(21, "timed calls of each", 1, 10_000)
