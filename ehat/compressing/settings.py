"""What `ehat compress` aims at. Each field is also a flag."""

from dataclasses import dataclass

from ..errors import InputError
from ..settings import Settings, setting

USUAL_SPEEDUP = 2.0
_AIMS = ("speedup", "latency_ms", "max_drop")


@dataclass(frozen=True, kw_only=True)
class Target(Settings):
    """Give at most one of the first three. Without any, the speed-up is 2."""

    speedup: float | None = setting(None, "how many times as fast as the source; by default 2", 1)
    latency_ms: float | None = setting(None, "a limit on latency, instead", 0)
    max_drop: float | None = setting(
        None, "the share of the source's score to give up at most, such as 0.02, instead", 0, 1
    )
    runtime: str | None = setting(
        None, "what will serve it; by default torch, or onnx to quantise", choices=("torch", "onnx")
    )
    quantize: str | None = setting(
        None, "quantise both the result and the source that it is timed against", choices=("int8",)
    )
    batch_size: int = setting(1, "texts in one call", 1, 4096)
    length: int | None = setting(None, "tokens to time; by default the texts' mean", 1)
    any_shape: bool = setting(False, "also drop heads, so that loading needs trust_remote_code")

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(aims := [key for key in _AIMS if getattr(self, key) is not None]) > 1:
            raise InputError(f"--{aims[0]} and --{aims[1]} both set the target; give one")
        if self.speedup == 1 or self.latency_ms == 0:
            raise InputError("speedup must be above 1, and latency_ms above 0")
        if self.quantize and self.runtime == "torch":
            raise InputError("--quantize is for --runtime onnx")
        if not aims:
            object.__setattr__(self, "speedup", USUAL_SPEEDUP)
        object.__setattr__(self, "runtime", self.runtime or ("onnx" if self.quantize else "torch"))

    @property
    def serving(self) -> list[str]:
        """What sets its timing apart from the usual one, for the names of files."""
        words = [self.quantize or ("onnx" if self.runtime == "onnx" else None)]
        words += [f"batch{self.batch_size}" if self.batch_size > 1 else None]
        return [*filter(None, [*words, f"length{self.length}" if self.length else None])]

    @property
    def name(self) -> str:
        forms = "{:g}x", "{:g}ms", "drop{:g}"
        aims = zip(forms, (getattr(self, key) for key in _AIMS), strict=True)
        return "-".join([*(form.format(x) for form, x in aims if x is not None), *self.serving])
