"""A profile's CSV file. Each row carries the conditions too, so that the one file is enough."""

import json
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path

from ..data.label_text import class_name, parse_value
from ..data.readers.table import read_table, spelling
from ..data.readers.text_files import open_text
from ..errors import InputError
from ..models.supernet import Supernet
from ..spaces import Architecture, Space
from ..spaces.subnet_files import parse_subnet
from ..storage.files import FORMAT_VERSION, check_version, write_records
from ..types import Record
from .settings import TimingSettings
from .terms import HAT_COLUMNS, terms_of, translation_terms
from .timing import Timing

SETTINGS = tuple(spec.name for spec in fields(TimingSettings))
CONDITIONS = (*SETTINGS, "backend", "device", "versions", "model", "space")
_HAT_LATENCIES = ("latency_mean_encoder", "latency_mean_decoder")


@dataclass
class Profile:
    """Subnets' timings and their conditions. HAT's files hold only `hat_rows`."""

    path: Path
    conditions: dict[str, str] = field(default_factory=dict)
    timings: dict[Architecture, Timing] = field(default_factory=dict)
    hat_rows: list[tuple[list[float], float]] = field(default_factory=list)  # averages, latency

    @property
    def terms(self) -> list[list[float]]:
        return [*map(terms_of, self.timings), *(translation_terms(row) for row, _ in self.hat_rows)]

    @property
    def latencies(self) -> list[float]:
        """The latencies at the machine's median speed, which may differ between groups of rows."""
        if self.hat_rows:
            return [latency for _, latency in self.hat_rows]
        timings = self.timings.values()
        usual = statistics.median(timing.yardstick_ms or 1 for timing in timings)
        return [timing.latency_ms * usual / (timing.yardstick_ms or 1) for timing in timings]

    def noise_ms(self, timing: Timing) -> float:
        """A new timing's spread, or if that is more, what it would gain at the slowest speed that
        the machine had during this profile."""
        slowest = max(row.yardstick_ms or 0 for row in self.timings.values())
        drift = slowest / timing.yardstick_ms - 1 if timing.yardstick_ms else 0
        return max(timing.spread_ms, timing.latency_ms * drift)

    def save(self, model: Supernet) -> None:
        length = int(self.conditions["length"])
        records = (
            timing._asdict()
            | {"parameters": model.count_parameters(s), "flops": model.count_flops(s, length)}
            | {"subnet": s.to_dict(), **self.conditions, "format_version": FORMAT_VERSION}
            for s, timing in self.timings.items()
        )
        write_records(self.path, records)

    def settings(self) -> Record:
        stored = {key: value for key, value in self.conditions.items() if key in SETTINGS and value}
        return {key: int(value) if value.isdecimal() else value for key, value in stored.items()}

    def check_made_for(self, wanted: Mapping[str, str]) -> None:
        differences = [
            f"{key} {self.conditions[key]!r}, not {value!r}"
            for key, value in wanted.items()
            if self.conditions.get(key, value) != value
        ]
        if differences:
            raise InputError(f"{self.path} was made for the {'; the '.join(differences)}")


def subject_of(model: Supernet, space: Space) -> dict[str, str]:
    """Names what a profile is of. Neither weights nor the number of classes affect a latency."""
    config, head = model.config, type(model).__name__.rpartition("SupernetFor")[2]
    inner = f", qkv-dim {config.qkv_dim}" if getattr(config, "qkv_dim", None) else ""
    inputs = (
        f"patches of {config.patch_size}" if model.reads_images else f"{config.vocab_size} words"
    )
    kind = f"{config.model_type} {head}, {inputs}{inner}"
    return {"model": kind, "space": f"{space.size} subnets, hash {space.digest()}"}


def read_profile(path: Path) -> Profile:
    with open_text(path) as file:
        is_hats = spelling(_HAT_LATENCIES[0]) in spelling(file.read(4096))
    return _read_hat_profile(path) if is_hats else _read_ehat_profile(path)


def _read_ehat_profile(path: Path) -> Profile:
    profile, names = Profile(path), ["format_version", "subnet", *Timing._fields, *CONDITIONS]
    for where, values in read_table(path, [[name] for name in names]):
        row = dict(zip(names, values, strict=True))
        check_version(parse_value(row["format_version"], where, what="format_version"), where)
        conditions = {key: class_name(row[key]) for key in CONDITIONS}
        profile.conditions = profile.conditions or conditions
        if changed := [key for key in CONDITIONS if conditions[key] != profile.conditions[key]]:
            raise InputError(f"{where}: {changed[0]} differs from the first row's")
        try:
            subnet = parse_subnet(json.loads(row["subnet"]), where)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{where}: the subnet is not JSON ({error})") from None
        if type(subnet) is not type(next(iter(profile.timings), subnet)):
            raise InputError(f"{where}: the subnet is of another model family than the first row's")
        latency = parse_value(row["latency_ms"], where, least=1e-6, what="latency_ms")
        keys = ["spread_ms", *(key for key in Timing._field_defaults if row[key])]
        times = {key: parse_value(row[key], where, least=0, what=key) for key in keys}
        profile.timings[subnet] = Timing(latency, **times)
    try:
        TimingSettings(**profile.settings())
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return profile


def _read_hat_profile(path: Path) -> Profile:
    profile, names = Profile(path), [*HAT_COLUMNS, *_HAT_LATENCIES]
    for where, values in read_table(path, [[name] for name in names]):
        pairs = zip(values, names, strict=True)
        *averages, encoder, decoder = (parse_value(v, where, 1e-6, what=name) for v, name in pairs)
        profile.hat_rows.append((averages, encoder + decoder))
    return profile
