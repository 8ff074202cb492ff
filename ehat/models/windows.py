"""For families in which some layers attend within a window, and the global ones to all tokens."""

from collections.abc import Sequence

from ..errors import InputError
from ..types import Config
from .layers.rotary import Rotary


def is_sliding(config: Config, layer: int) -> bool:
    kind = config.layer_types[layer]
    if kind not in ("full_attention", "sliding_attention"):
        raise InputError(f"the model's layer_types has {kind!r}, which eHAT does not support")
    return kind == "sliding_attention"


def keep_layer_types(config: Config, layers: Sequence[int]) -> None:
    config.layer_types = [config.layer_types[layer] for layer in layers]


def rotary_of(config: Config, layer: int) -> Rotary:
    return Rotary.of(config, config.rope_parameters[config.layer_types[layer]])


def global_period(config: Config, layers: Sequence[int], first: bool) -> int | None:
    """Every how many of these layers one is global, if so: the `first` of each run, or the last."""
    is_local = [is_sliding(config, layer) for layer in layers]
    period = [*is_local[first:], False].index(False) + 1
    return period if all(x == bool(n % period) for n, x in enumerate(is_local, not first)) else None


def periodic_layers(
    config: Config, wanted: Sequence[int], among: Sequence[int], *, first: bool
) -> list[int]:
    """The layers nearest to those wanted, and as many, that have a `global_period`."""

    def overlap(layers: list[int]) -> int:
        return len({*wanted}.intersection(layers))

    if global_period(config, wanted, first):
        return [*wanted]
    if first and is_sliding(config, 0):
        return []
    candidates, start = [], [0] if first else []
    for period in range(1, len(wanted) + 2 - first):
        best = {len(start): start}  # by their number
        for layer in sorted({*among} - {*start}):
            for count, layers in [*best.items()]:
                if is_sliding(config, layer) == bool((count + (not first)) % period):
                    best[count + 1] = max([*layers, layer], best.get(count + 1, []), key=overlap)
        candidates.append(best.get(len(wanted), []))
    return max(candidates, key=overlap, default=[])
