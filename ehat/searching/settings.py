"""What a latency is measured on, and how a search runs. Each field is also a flag."""

from dataclasses import dataclass

from ..errors import InputError
from ..settings import Settings, setting

MAX_SUBNETS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class TimingSettings(Settings):
    runtime: str = setting(
        "torch",
        "what will run the model; torch and onnx run its export",
        choices=("ehat", "torch", "onnx"),
    )
    batch_size: int = setting(1, "sequences in one call", 1, 4096)
    length: int | None = setting(
        None, "tokens of the input; by default the run's, or 30 to translate", 1
    )
    new_tokens: int | None = setting(
        None, "decoding steps; by default 30, or the length to translate", 1
    )
    num_beams: int | None = setting(
        None, "rows of a step; by default 5 to translate, else 1", 1, 256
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
    """With how much is timed, on which a latency does not depend."""

    samples: int = setting(100, "subnets to profile", 1, MAX_SUBNETS)
    repeats: int = setting(21, "timed calls of each", 1, 10_000)


@dataclass(frozen=True, kw_only=True)
class Limits(Settings):
    latency_ms: float | None = setting(None, "the limit on latency", 0)
    max_parameters: float | None = setting(None, "the limit on parameters, such as 40e6", 0)
    max_flops: float | None = setting(None, "the limit on one sequence's FLOPs", 0)


@dataclass(frozen=True, kw_only=True)
class SearchSettings(Settings):
    """The defaults and the names are HAT's."""

    strategy: str = setting(
        "evolution", "random scores as many subnets", choices=("evolution", "random")
    )
    fitness: str = setting("loss", "the validation loss, or one of the task's metrics")
    evo_iter: int = setting(30, "rounds after the first population", 0)
    population_size: int = setting(125, "random subnets to begin with", 1)
    parent_size: int = setting(25, "the best, which breed the next round", 1)
    mutation_size: int = setting(50, "mutations in each round", 0)
    crossover_size: int = setting(50, "uniform crossovers in each round", 0)
    mutation_prob: float = setting(0.3, "the chance that a mutation redraws a size", 0, 1)
    seed: int = setting(42, "for the subnets that are drawn", 0)

    @property
    def budget(self) -> int:
        return self.population_size + self.evo_iter * (self.mutation_size + self.crossover_size)

    def __post_init__(self) -> None:
        super().__post_init__()
        if max(self.budget, self.evo_iter, self.parent_size) > MAX_SUBNETS:
            raise InputError(f"the search would score more than the limit of {MAX_SUBNETS} subnets")
