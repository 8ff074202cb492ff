"""What every search space does."""

import hashlib
import json
import random
from collections.abc import Callable, Iterable, Iterator, Sequence

from ..errors import SubnetError
from ..limits import MAX_FFN_SIZE, MAX_LAYERS
from ..storage.files import PathLike, write_json
from ..types import Record
from .architecture import Architecture, Gene, whole_numbers

Pick = Callable[[Gene, Sequence[int]], int]


class Space:
    """A set of subnets. Unless it lists them, it is defined by the choices in `assemble`."""

    @property
    def size(self) -> int:
        """The number of subnets."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Architecture]:
        raise NotImplementedError

    def sample(self, rng: random.Random) -> Architecture:
        return self.assemble(lambda _, choices: rng.choice(choices))

    def assemble(self, pick: Pick) -> Architecture:
        """The subnet whose every size `pick` has chosen. A listed space has no choices to offer."""
        raise NotImplementedError

    def extremes(self) -> list[Architecture]:
        """Subnets in which, between them, every layer has each of its choices."""
        raise NotImplementedError

    def to_dict(self) -> Record:
        raise NotImplementedError

    @property
    def smallest(self) -> Architecture:
        return self.assemble(lambda _, choices: choices[0])

    @property
    def largest(self) -> Architecture:
        return self.assemble(lambda _, choices: choices[-1])

    def sample_distinct(self, count: int, seed: int) -> list[Architecture]:
        """`count` different subnets, or all if there are no more. A larger count adds to them."""
        rng, drawn, count = random.Random(seed), dict[Architecture, None](), min(count, self.size)
        while len(drawn) < count:
            drawn[self.sample(rng)] = None
        return list(drawn)

    def digest(self) -> str:
        return hashlib.blake2b(json.dumps(self.to_dict()).encode(), digest_size=6).hexdigest()

    def save(self, path: PathLike) -> None:
        write_json(path, self.to_dict())

    def check_fits(self, supernet: Architecture) -> None:
        try:
            self.largest.check_fits(supernet)  # first, since a vast space has many extremes
            for subnet in self.extremes():
                subnet.check_fits(supernet)
        except SubnetError as error:
            raise SubnetError(f"the search space does not fit the model: {error}") from None

    def _sort_choices(self, names: Iterable[str]) -> None:
        """Checks these fields of a frozen dataclass, and stores each as an ascending tuple."""
        for name in names:
            most = MAX_LAYERS if name.endswith("_layers") else MAX_FFN_SIZE
            choices = whole_numbers(name, getattr(self, name), most=most)
            object.__setattr__(self, name, tuple(sorted(set(choices))))
