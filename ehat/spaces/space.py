"""What every search space does."""

import hashlib
import json
import random
from collections.abc import Callable, Iterator, Sequence

from ..errors import SubnetError
from ..storage.files import PathLike, write_json
from ..types import Record
from .architecture import Architecture, Gene

Pick = Callable[[Gene, Sequence[int]], int]


class Space:
    @property
    def size(self) -> int:
        """The number of subnets."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Architecture]:
        raise NotImplementedError

    def sample(self, rng: random.Random) -> Architecture:
        raise NotImplementedError

    def assemble(self, pick: Pick) -> Architecture:
        """The subnet whose every size `pick` has chosen. A listed space has no choices to offer."""
        raise NotImplementedError

    def extremes(self) -> list[Architecture]:
        """Subnets in which, between them, every layer has each of its choices."""
        raise NotImplementedError

    def to_dict(self) -> Record:
        raise NotImplementedError

    def _extreme(self, end: int) -> Architecture:
        raise NotImplementedError

    @property
    def smallest(self) -> Architecture:
        return self._extreme(0)

    @property
    def largest(self) -> Architecture:
        return self._extreme(-1)

    def sample_distinct(self, count: int, seed: int) -> list[Architecture]:
        """`count` different subnets, or all if there are no more. A larger count adds to them."""
        rng, found, count = random.Random(seed), dict[Architecture, None](), min(count, self.size)
        while len(found) < count:
            found[self.sample(rng)] = None
        return list(found)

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
