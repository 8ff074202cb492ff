"""A run's graphs, each captured when its work first comes up."""

from collections.abc import Collection, Hashable

from ...graphs import Recorder, Work


class GraphCache:
    """CUDA graphs by key. Each call does its work exactly once, and does it eagerly where there is
    no recorder or a capture has failed."""

    def __init__(self, recorder: Recorder | None) -> None:
        self._recorder = recorder
        self.graphs: dict[Hashable, Work] = {}
        self._warmed: dict[Hashable, set[Hashable]] = {}

    @property
    def is_off(self) -> bool:
        return self._recorder is None

    def turn_off(self) -> None:
        self._drop_all()
        self._recorder = None

    def run(self, kind: Hashable, parts: Collection[Hashable], work: Work) -> None:
        """Runs a pass through some `parts` of a model. A warm-up takes as much memory again as the
        pool holds, so there is none if all parts have had one for this `kind` of work."""
        if replay := self.graphs.get(key := (kind, *parts)):
            return replay()
        is_new = kind not in self._warmed or not self._warmed[kind].issuperset(parts)
        if is_new and self.graphs and self._recorder and self._recorder.is_crowded():
            self._drop_all()
        self._record(key, work, warms_up=is_new)
        self._warmed.setdefault(kind, set()).update(parts)

    def run_small(self, key: Hashable, work: Work) -> None:
        """Runs work that needs little memory, and so always gets a warm-up."""
        if replay := self.graphs.get(key):
            return replay()
        self._record(key, work, warms_up=True)

    def _record(self, key: Hashable, work: Work, warms_up: bool) -> None:
        if self._recorder is None:
            return work()
        if warms_up:
            self._recorder.warm_up(work)
        if replay := self._recorder.capture(work):
            self.graphs[key] = replay
        else:
            self.turn_off()
        if not warms_up:
            (replay or work)()

    def _drop_all(self) -> None:
        self.graphs.clear()
        if self._recorder is not None:
            self._recorder.start_anew()
