"""Fills a profile, and checks that one suits a search."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..models.supernet import Supernet
from ..progress_bars import bar
from ..spaces import Architecture, Space, TranslationSubnet
from .profile_file import Profile, read_profile, subject_of
from .profiler import Profiler
from .terms import HAT_COLUMNS, stack_averages


def subnets_to_profile(space: Space, count: int, seed: int) -> list[Architecture]:
    """Samples subnets. The space's two ends come first, so that no prediction is extrapolated."""
    sampled = space.sample_distinct(count, seed)
    return list(dict.fromkeys([space.smallest, space.largest, *sampled]))[:count]


def fill_profile(
    path: Path,
    model: Supernet,
    space: Space,
    subnets: Sequence[Architecture],
    profiler: Profiler,
    anew: bool = False,
) -> Profile:
    """Times the subnets that the file lacks, and saves it after each group of them."""
    conditions = profiler.conditions() | subject_of(model, space)
    profile = read_profile(path) if path.exists() and not anew else Profile(path, conditions)
    if not profile.conditions:
        raise InputError(f"{path} is one of HAT's files, which eHAT does not add to")
    profile.check_made_for(conditions)
    missing = [subnet for subnet in dict.fromkeys(subnets) if subnet not in profile.timings]
    with bar("Profiling", total=len(missing)) as progress:
        for group in profiler.groups(missing):
            profile.timings |= group
            profile.save(model)
            progress.update(len(group))
    return profile


def is_from_here(profile: Profile, model: Supernet, space: Space, profiler: Profiler) -> bool:
    """Whether it was made on this device. Raises if it was made for something else."""
    if not profile.conditions:
        _check_covers(profile, space)
        return False
    here = profiler.conditions()
    is_local = here.pop("device") == profile.conditions["device"]
    unchecked = ["versions"] if is_local else ["versions", "backend"]
    checked = {key: value for key, value in here.items() if key not in unchecked}
    profile.check_made_for(subject_of(model, space) | checked)
    return is_local


def _check_covers(profile: Profile, space: Space) -> None:
    """Checks that the space's widths and depths lie among a HAT file's, which names no space."""
    rows = np.array([averages for averages, _ in profile.hat_rows])
    for subnet in space.smallest, space.largest:
        if not isinstance(subnet, TranslationSubnet):
            raise InputError(f"{profile.path} times HAT's models, but this one does not translate")
        for name, value, seen in zip(HAT_COLUMNS, stack_averages(subnet), rows.T, strict=True):
            if not name.endswith("_avg") and not seen.min() <= value <= seen.max():
                raise InputError(
                    f"{profile.path} was made for another space: its {name} is {seen.min():g} to "
                    f"{seen.max():g}, but this one's reaches {value:g}"
                )
