"""CUDA graphs, simulated on the CPU.

As on a GPU, capturing changes no buffer, and a replay runs no Python of the product: only the
recorded Triton launches and torch operators, with their recorded arguments.
"""

from contextlib import ExitStack
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_EMPTY = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
_SYNCHRONISING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class HostRead(AssertionError):
    pass


def _refuse(*_, **__):
    raise HostRead("a tensor was read on the host")


class NoHostReads(TorchDispatchMode):
    """Refuses the operators that would wait for a GPU."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if _SYNCHRONISING & set(operator.tags):
            raise HostRead(f"{operator} reads a tensor on the host")
        return self.call(operator, args, kwargs or {})

    def call(self, operator, args, kwargs):
        return operator(*args, **kwargs)


class Graph(NoHostReads):
    def __init__(self):
        super().__init__()
        self._launches, self._capturing = [], ExitStack()

    def begin(self):
        from triton.runtime.interpreter import InterpretedFunction

        run = InterpretedFunction.run

        def record(*args, **kwargs):
            self._launches.append(lambda: run(*args, **kwargs))

        for context in (
            torch.random.fork_rng(),  # only replays draw
            mock.patch.object(InterpretedFunction, "run", record),
            mock.patch.multiple(torch.Tensor, tolist=_refuse, numpy=_refuse),
            mock.patch("ehat_kernels.backends.host.check_ids"),  # which only a CPU's ids get
            self,
        ):
            self._capturing.enter_context(context)

    def end(self):
        self._capturing.close()

    def call(self, operator, args, kwargs):
        if operator is aten.lift_fresh.default:
            raise HostRead("a tensor was uploaded from the host")
        if operator._schema.is_mutable:
            self._launches.append(lambda: operator(*args, **kwargs))
            return kwargs.get("out", args[0]) if operator._schema.returns else None
        out = operator(*args, **kwargs)
        results = [x for x in tree_leaves(out) if torch.is_tensor(x)]
        if operator.overloadpacket in _EMPTY:  # the memory pool is shared, so nothing survives
            self._launches.append(lambda: out.fill_(torch.nan if out.is_floating_point() else -1))
        elif results and not operator.is_view:

            def again():
                fresh = [x for x in tree_leaves(operator(*args, **kwargs)) if torch.is_tensor(x)]
                for result, values in zip(results, fresh, strict=True):
                    result.copy_(values)

            self._launches.append(again)
        return out

    @torch.no_grad()
    def __call__(self):
        for launch in self._launches:
            launch()
