"""Runs a call's layers in each of the three ways: in C++, straight on the kernels, or op by op."""

from collections import Counter
from unittest import mock

from ehat.models.layers import sublayers
from ehat_kernels import plans


def without_cpp(call):
    with (
        mock.patch.object(plans, "kernels_for", lambda *_: None),
        mock.patch.object(plans.native, "kernels_for", lambda *_: None),
    ):
        return call()


def op_by_op(call):
    with mock.patch.object(plans.direct, "run", lambda *_: None):
        return without_cpp(call)


def ways_of(call):
    """Its result, and how many of the layers that were called went each way. None is called where
    C++ runs a whole stack."""
    ways, describe = Counter(), sublayers.sublayers_of

    def counting(way, run):
        def counted(launch, x):
            out, is_layer = (
                run(launch, x),
                any(step.op == "attention" for step in launch.plan.steps),
            )
            ways[way] += is_layer and out is not None
            return out

        return counted

    def described(steps, *arguments):
        ways["op by op"] += type(steps) is plans.Steps
        return describe(steps, *arguments)

    with (
        mock.patch.object(plans.native, "run", counting("C++", plans.native.run)),
        mock.patch.object(plans.direct, "run", counting("direct", plans.direct.run)),
        mock.patch.object(sublayers, "sublayers_of", described),
    ):
        return call(), dict(+ways)
