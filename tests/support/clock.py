from ehat.latency.profiler import Profiler
from ehat.latency.timing import Timing


class Clock:
    """Stands in for timing, so that no test depends on the machine's speed."""

    def __init__(self):
        self.timed, self.slowdown, self.gain_of_int8 = [], 1.0, 1.0
        self.gain_of_lean_layers = 1.0

    def latency(self, subnet):
        area = (getattr(subnet, "resolution", None) or 32) ** 2 / 32**2
        return self.slowdown * (1 + subnet.approx_parameters / 1000) * area

    def groups(self, subnets):
        for start in range(0, len(subnets), 16):
            self.timed += (group := subnets[start : start + 16])
            yield {
                subnet: Timing(self.latency(subnet), 0.01, yardstick_ms=self.slowdown)
                for subnet in group
            }

    def profiler(self):
        """Its workloads are the subnets themselves, with their dtype and their back end."""

        def workload(profiler, subnet):
            return subnet, profiler.conditions()["backend"] or profiler.settings.dtype

        return type("Profiler", (Profiler,), {"workload": workload})

    def time_workloads(self, workloads, *_):
        self.timed += [subnet for subnet, _ in workloads]
        gains = {"fp32": 1, "int8": self.gain_of_int8, "lean": self.gain_of_lean_layers}
        return [
            Timing(self.latency(subnet) / gains[kind], 0.01, yardstick_ms=self.slowdown)
            for subnet, kind in workloads
        ]
