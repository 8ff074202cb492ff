"""Runs a call with and without launch plans."""

from unittest import mock

from ehat.models.layer import Layer
from ehat_kernels import plans


def op_by_op(call):
    with mock.patch.object(plans, "kernels_for", lambda *_: None):
        return call()


def planned(call):
    """Its result, and the layers that were called."""
    with mock.patch.object(Layer, "forward", autospec=True, side_effect=Layer.forward) as spy:
        return call(), spy.call_count
