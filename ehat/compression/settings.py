"""What `ehat compress` aims at. Each field is also a flag."""

from dataclasses import dataclass

from ..errors import InputError
from ..settings import Settings, setting

USUAL_SPEEDUP = 2.0
_AIMS = {"speedup": "{:g}x", "latency_ms": "{:g}ms", "max_drop": "drop{:g}"}


@dataclass(frozen=True, kw_only=True)
class Target(Settings):
    """The goal, of which at most one of the first three is given. By default it is a 2× speed."""

    speedup: float | None = setting(None, "how many times as fast as the source; by default 2", 1)
    latency_ms: float | None = setting(None, "a limit on latency, instead", 0)
    max_drop: float | None = setting(
        None, "the share of the source's score to give up at most, such as 0.02, instead", 0, 1
    )
    runtime: str | None = setting(
        None, "what will serve it; by default torch, or onnx to quantise", choices=("torch", "onnx")
    )
    quantize: str | None = setting(None, "also quantise the result", choices=("int8",))
    batch_size: int = setting(1, "texts in one call", 1, 4096)
    length: int | None = setting(None, "tokens to time; by default the texts' mean", 1)
    num_beams: int | None = setting(
        None, "that an encoder-decoder will be served with; by default its own", 1, 256
    )
    any_shape: bool | None = setting(
        None,
        "give each sublayer its own width, which needs trust_remote_code; by default with onnx",
    )
    size_mb: float | None = setting(None, "a limit on the weights and the tokenizer, in MB", 0)
    trim_vocabulary: bool = setting(False, "drop the word pieces that your language does not need")
    serve_on: str | None = setting(
        None, "the device to time on; by default the one that trains", choices=("cpu", "gpu")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(aims := [key for key in _AIMS if getattr(self, key) is not None]) > 1:
            raise InputError(f"--{aims[0]} and --{aims[1]} both set the target; give one")
        if self.speedup == 1 or 0 in (self.latency_ms, self.size_mb):
            raise InputError("speedup must be above 1, and latency_ms and size_mb above 0")
        if self.quantize and self.runtime == "torch":
            raise InputError("--quantize is for --runtime onnx")
        if not aims and self.size_mb is None:
            object.__setattr__(self, "speedup", USUAL_SPEEDUP)
        object.__setattr__(self, "runtime", self.runtime or ("onnx" if self.quantize else "torch"))
        if self.runtime == "onnx" and self.serve_on == "gpu":
            raise InputError("eHAT times ONNX Runtime only on the CPU, so --serve_on cannot be gpu")
        if self.any_shape is None:
            object.__setattr__(self, "any_shape", self.runtime == "onnx")

    @property
    def serving(self) -> list[str]:
        """What sets its timing apart from the usual one, for the names of files."""
        runtime = self.quantize or ("onnx" if self.runtime == "onnx" else None)
        batch = f"batch{self.batch_size}" if self.batch_size > 1 else None
        length = f"length{self.length}" if self.length else None
        beams = f"beams{self.num_beams}" if self.num_beams else None
        return [*filter(None, [runtime, self.serve_on, batch, length, beams])]

    def serves_on_gpu(self, device_type: str) -> bool:
        """Whether it does, for a model that trains on such a device, if its runtime can."""
        return device_type == "cuda" and self.serve_on != "cpu"

    @property
    def name(self) -> str:
        forms = (_AIMS | {"size_mb": "{:g}mb"}).items()
        aims = [form.format(x) for key, form in forms if (x := getattr(self, key)) is not None]
        return "-".join([*aims, *(["trimmed"] if self.trim_vocabulary else []), *self.serving])
