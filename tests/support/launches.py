"""Counts what a GPU would be asked to launch."""

from contextlib import ExitStack
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

aten = torch.ops.aten
# Allocation is free, and dropout's seed is drawn on the host.
_NO_LAUNCH = (aten.empty, aten.empty_like, aten.new_empty, aten._unsafe_view, aten.promote_types)
_NO_LAUNCH += (aten._local_scalar_dense, aten.is_same_size)


class Launches(TorchDispatchMode):
    """Triton's launches, and the torch operators that do work."""

    def __init__(self):
        super().__init__()
        self.kernels = self.operators = 0
        self._patches = ExitStack()

    @property
    def total(self):
        return self.kernels + self.operators

    def __enter__(self):
        from ehat_kernels.backends.triton.launch import Kernel
        from ehat_kernels.backends.triton.tape import Tape

        run, replay = Kernel.__call__, Tape.__call__

        def counted(*args, **options):
            self.kernels += 1
            with _disable_current_modes():
                return run(*args, **options)

        def counted_tape(tape, *args):
            self.kernels += len(tape.launches)
            with _disable_current_modes():
                return replay(tape, *args)

        self._patches.enter_context(mock.patch.object(Kernel, "__call__", counted))
        self._patches.enter_context(mock.patch.object(Tape, "__call__", counted_tape))
        return super().__enter__()

    def __exit__(self, *details):
        self._patches.close()
        return super().__exit__(*details)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out = operator(*args, **(kwargs or {}))
        is_seed = operator.overloadpacket is aten.randint and out.is_cpu
        is_mark = operator.namespace == "profiler"
        self.operators += not (
            operator.is_view or is_seed or is_mark or operator.overloadpacket in _NO_LAUNCH
        )
        return out
