"""Each step's two passes as calls of a back end's kernels, without the ops' checks.

A forward pass returns what its backward pass gets: a record of the call, and the tensors to save.
Activations are matrices at the capacity of their sizes.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.interface import (
    AddSpec,
    AttentionSpec,
    Bias,
    Dropout,
    EmbeddingSpec,
    GateSpec,
    Kernels,
    LinearSpec,
    NormSpec,
    RotarySpec,
    reaches,
)
from ..memory import empty, empty_like
from ..offsets import Offsets
from ..ops import layer_norm
from ..ops.base.weight_buffers import running_sums
from ..size import SizeLike, capacity
from .recording import INPUT, Plan, Step
from .steps import Keys, Steps, in_use

Saved = Sequence[Tensor]
Kept = tuple[Any, Sequence[Any]]  # a pass's record of its call, and its saved tensors


class Forward:
    """The state of one launch's forward pass. `dtype` is that of the products, and `is_mixed` says
    whether autocast has chosen it."""

    dropouts: Iterator[Dropout]

    def __init__(
        self,
        kernels: Kernels,
        values: list[Any],
        dtype: torch.dtype,
        is_mixed: bool,
        for_backward: bool,
    ) -> None:
        self.kernels, self.values, self.operands = kernels, values, values
        self.device, self.dtype, self.is_mixed = values[INPUT].device, dtype, is_mixed
        self.for_backward = for_backward

    def use_cast_copies(self, places: Sequence[int], copies: Sequence[Tensor]) -> None:
        """The products read these instead of the values there."""
        self.operands = self.values.copy()
        for place, copy in zip(places, copies, strict=True):
            self.operands[place] = copy


class Backward:
    """The state of one launch's backward pass."""

    kept: dict["Pass", Kept]
    wanted: frozenset[int]
    grads: list[Any]

    def __init__(self, kernels: Kernels) -> None:
        self.kernels, self.recomputed = kernels, dict[Pass, Tensor]()

    def add(self, place: int, grad: Tensor | None, rows: SizeLike, width: SizeLike) -> None:
        """`grad` is new, so the sum may overwrite it."""
        if grad is not None and (earlier := self.grads[place]) is not None:
            self.kernels.add(AddSpec(rows, width), earlier, grad, grad)
        self.grads[place] = grad


class Pass:
    """The forward and backward pass of one step of a plan."""

    is_recomputed = False  # by the backward pass of the linears that read it, to save memory

    def __init__(self, step: Step, plan: Plan, earlier: dict[int, "Pass"]) -> None:
        """`earlier` has the pass that makes each result so far."""
        self.given, self.outputs, self.out = step.arguments, step.outputs, step.outputs[0]
        readers = {other.op for other in plan.steps if self.out in other.inputs}
        self.feeds_linears = readers == {"linear"}
        self.drops = hasattr(self.given, "rate") and not plan.is_constant(self.given.rate)

    def forward(self, run: Forward) -> Kept:
        raise NotImplementedError

    def backward(self, run: Backward, call: Any, saved: Saved) -> None:
        raise NotImplementedError

    def recompute(self, run: Backward) -> Tensor:
        raise NotImplementedError


# The dtypes are those of x, the weights and the biases. The tensors are lent gradient sums.
_Dtypes = list[torch.dtype]
_LinearCall = tuple[Kernels, LinearSpec, torch.dtype, list[Tensor] | None, _Dtypes, _Dtypes]


class Linear(Pass):
    def __init__(self, step: Step, plan: Plan, earlier: dict[int, Pass]) -> None:
        super().__init__(step, plan, earlier)
        source = earlier.get(self.given.x)
        self._recomputer = source if source and source.is_recomputed else None
        # The gradient goes through the activation that made x in the same launch.
        is_fused = isinstance(source, Linear) and source.given.activation and source.feeds_linears
        self._activator = source if is_fused else None
        self._parameters = frozenset((*self.given.weights, *self.given.biases))
        self.is_recomputed = self.given.is_recomputed and self.feeds_linears

    def forward(self, run: Forward) -> Kept:
        given, values, dtype, for_backward = self.given, run.values, run.dtype, run.for_backward
        x, rows, outputs = values[given.x], values[given.rows], values[given.out_features]
        spec = LinearSpec(
            x.shape[0] if rows is None else rows,
            values[given.in_features],
            outputs,
            dtype,
            given.activation,
            self._activator.given.activation if self._activator else None,
        )
        kernels, x_dtype = run.kernels.for_product(spec, for_backward), x.dtype
        weights = [run.operands[i] for i in given.weights]
        biases = [run.operands[i] for i in given.biases]
        if x_dtype != dtype or any(weight.dtype != dtype for weight in weights):
            x, *weights = kernels.linear_operands(spec, x, weights, for_backward)
        shape = x.shape[0], capacity(outputs)
        outs = [empty(shape, dtype, run.device) for _ in weights]
        has_slope = for_backward and given.activation and not self.is_recomputed
        slope = empty(shape, dtype, run.device) if has_slope else None
        kernels.linear_forward(spec, x, weights, biases, outs, slope)
        values[self.out : self.out + len(outs)] = outs
        if not for_backward:
            return None, ()
        wholes = [values[i] for i in given.weights]
        sums = running_sums(wholes) if kernels.is_for_gpu else None
        weight_dtypes = [whole.dtype for whole in wholes]
        bias_dtypes = [getattr(values[i], "dtype", None) for i in given.biases]
        call = kernels, spec, x_dtype, sums, weight_dtypes, bias_dtypes
        return call, (slope, None if self._recomputer else x, *weights, *biases)

    def recompute(self, run: Backward) -> Tensor:
        """Gives the output again, and puts the activation's slope among the saved tensors."""
        if self not in run.recomputed:
            call, (_, x, weight, bias) = run.kept[self]
            (kernels, spec, *_), source = call, self._input(run, call, x, [weight])
            out = empty((source.shape[0], capacity(spec.out_features)), spec.dtype, source.device)
            kernels.linear_forward(spec, source, [weight], [bias], [out], slope := empty_like(out))
            run.recomputed[self], run.kept[self] = out, (call, (slope, x, weight, bias))
        return run.recomputed[self]

    def _input(self, run: Backward, call: _LinearCall, saved: Tensor, weights: Saved) -> Tensor:
        if not self._recomputer:
            return saved
        (kernels, spec, *_), x = call, self._recomputer.recompute(run)
        return x if x.dtype == spec.dtype else kernels.linear_operands(spec, x, weights, True)[0]

    def backward(self, run: Backward, call: _LinearCall, saved: Saved) -> None:
        given, count = self.given, len(self.outputs)
        run.recomputed.pop(self, None)
        (kernels, spec, x_dtype, sums, weight_dtypes, bias_dtypes), (slope, x) = call, saved[:2]
        weights, biases = saved[2 : 2 + count], saved[2 + count :]
        grads = run.grads[self.out : self.out + count]
        if slope is not None and not self.feeds_linears:
            grads = [kernels.through_activation(spec, grads[0], slope)]
        if given.x in run.wanted:
            x_grad = empty(
                (grads[0].shape[0], capacity(spec.in_features)), x_dtype, grads[0].device
            )
            if self._activator and self._activator.is_recomputed:
                self._activator.recompute(run)
            x_slope = run.kept[self._activator][1][0] if self._activator else None
            kernels.linear_input_grad(spec, grads, weights, x_grad, x_slope, run.grads[given.x])
            run.grads[given.x] = x_grad
        if self._parameters.isdisjoint(run.wanted):
            return
        x = self._input(run, call, x, weights)
        pairs = zip(biases, bias_dtypes, strict=True)
        bias_grads = [None if bias is None else empty_like(bias, dtype) for bias, dtype in pairs]
        weight_grads = sums or [*map(kernels.empty_weight_grad, weights, weight_dtypes)]
        kernels.linear_parameter_grads(spec, grads, x, weight_grads, bias_grads, bool(sums))
        for place, grad in zip(given.biases, bias_grads, strict=True):
            run.grads[place] = grad
        for place, grad in zip(given.weights, () if sums else weight_grads, strict=False):
            run.grads[place] = grad


class Norm(Pass):
    def __init__(self, step: Step, plan: Plan, earlier: dict[int, Pass]) -> None:
        super().__init__(step, plan, earlier)
        # Models with a gate are large enough for memory to matter more than a norm's time.
        saves_memory = any(
            other.op == "gate" or vars(other.arguments).get("is_recomputed") for other in plan.steps
        )
        is_alone = plan.is_constant(self.given.residual) and not self.drops
        self.is_recomputed = saves_memory and is_alone and self.feeds_linears

    def forward(self, run: Forward) -> Kept:
        given, values = self.given, run.values
        x, residual, rows = values[given.x], values[given.residual], values[given.rows]
        weight, bias, eps, is_rms = [values[i] for i in given.norm]
        if self.feeds_linears and run.kernels.is_for_gpu:
            dtype = run.dtype  # which spares them a cast
        elif (residual is not None and residual.dtype != x.dtype) or (run.is_mixed and x.is_cuda):
            dtype = torch.float32
        else:
            dtype = x.dtype
        spec = NormSpec(
            x.shape[0] if rows is None else rows,
            values[given.width],
            eps or 0.0,
            next(run.dropouts) if self.drops else None,
            dtype,
            is_rms,
            weight.shape[0] if is_rms and weight is not None else 0,
        )
        values[self.out], total = layer_norm.forward_pass(
            run.kernels, spec, x, residual, weight, bias, run.for_backward
        )
        return (spec, x.dtype, None if residual is None else residual.dtype), (total, weight, bias)

    def recompute(self, run: Backward) -> Tensor:
        if self not in run.recomputed:
            (spec, *_), (x, weight, bias) = run.kept[self]
            out, _ = layer_norm.forward_pass(run.kernels, spec, x, None, weight, bias, False)
            run.recomputed[self] = out
        return run.recomputed[self]

    def backward(
        self, run: Backward, call: tuple[NormSpec, torch.dtype, torch.dtype | None], saved: Saved
    ) -> None:
        given, grads, (spec, x_dtype, residual_dtype) = self.given, run.grads, call
        run.recomputed.pop(self, None)
        total, weight, bias = saved
        x_grad, residual_grad, grads[given.norm.weight], grads[given.norm.bias] = (
            layer_norm.backward_pass(
                run.kernels, spec, grads[self.out], total, weight, bias, x_dtype, residual_dtype
            )
        )
        run.add(given.x, x_grad, spec.rows, spec.width)
        run.add(given.residual, residual_grad, spec.rows, spec.width)


class HeadNorm(Pass):
    def forward(self, run: Forward) -> Kept:
        given, values = self.given, run.values
        x, weight = values[given.x], values[given.norm.weight]
        heads, out = x.view(-1, weight.shape[0]), empty_like(x)
        spec = NormSpec(*heads.shape, values[given.norm.eps] or 0.0, None, x.dtype, True)  # type: ignore[call-arg]
        run.kernels.layer_norm_forward(spec, heads, None, weight, None, None, out.view_as(heads))
        values[self.out] = out
        return (spec, values[given.rows], values[given.width]), (x, weight)

    def backward(
        self, run: Backward, call: tuple[NormSpec, SizeLike | None, SizeLike], saved: Saved
    ) -> None:
        (spec, rows, width), (x, weight), grad = call, saved, run.grads[self.out]
        if (used := in_use(rows, width, x.device)) is not None:  # or they would reach the gain
            x, grad = x.where(used, 0), grad.where(used, 0)
        count = capacity(spec.rows)
        heads, head_grads = x.reshape(count, -1), grad.reshape(count, -1)
        x_grad, _, run.grads[self.given.norm.weight], _ = layer_norm.backward_pass(
            run.kernels, spec, head_grads, heads, weight, None, x.dtype, None
        )
        run.grads[self.given.x] = x_grad.view_as(x)


class Attention(Pass):
    def __init__(self, step: Step, plan: Plan, earlier: dict[int, Pass]) -> None:
        super().__init__(step, plan, earlier)
        causal, window, scale = self.given.options
        self._mask = *reaches(causal, window), None if scale is None else float(scale)
        self._qkv = self.given.q, self.given.keys.k, self.given.keys.v

    def forward(self, run: Forward) -> Kept:
        given, values = self.given, run.values
        offsets, key_offsets = values[given.offsets], values[given.keys.offsets]
        if offsets is None:
            return self._on_a_cache(run)
        qkv = [values[i].unsqueeze(0) for i in self._qkv]
        heads, key_heads = values[given.heads], values[given.key_heads]
        key_mask, bias = values[given.keys.mask], values[given.relative_bias]
        is_known = type(offsets) is Offsets and type(key_offsets) is Offsets
        spec = AttentionSpec(
            heads,
            values[given.width],
            offsets.values if type(offsets) is Offsets else offsets,
            key_offsets.values if type(key_offsets) is Offsets else key_offsets,
            qkv[1].shape[1],
            None if key_mask is None else key_mask[None].contiguous(),
            *self._mask,
            next(run.dropouts) if self.drops else None,
            (offsets, key_offsets) if is_known else None,
            None if bias is None else _as_bias(bias, capacity(heads), run.for_backward),
            None if key_heads == heads else key_heads,
            values[given.head_size] or None,
        )
        kernels = run.kernels.for_attention(spec, qkv[0])
        out, stats = kernels.attend(spec, qkv, False, run.for_backward)
        values[self.out] = out.squeeze(0)
        return (kernels, spec), (out, stats, bias, *qkv)

    def _on_a_cache(self, run: Forward) -> Kept:
        """Only decoding has no offsets, and it needs no gradient."""
        values, given = run.values, dict(vars(self.given))
        q, keys, options = values[given.pop("q")], given.pop("keys"), given.pop("options")
        operands = {name: values[place] for name, place in given.items()}
        cache = Keys(*(values[place] for place in keys))
        by_sequence = q.view(len(cache.k), -1, q.size(1))
        mixed = Steps().attention(by_sequence, cache, options=options, **operands)
        values[self.out] = mixed.flatten(0, 1)
        return None, ()

    def backward(self, run: Backward, call: tuple[Kernels, AttentionSpec], saved: Saved) -> None:
        (kernels, spec), (out, stats, bias, *qkv) = call, saved
        grad = run.grads[self.out].unsqueeze(0)
        grads = kernels.attend_backward(spec, qkv, out, stats, grad, False)
        for place, grad in zip(self._qkv, grads, strict=False):
            run.grads[place] = grad.squeeze(0)
        if len(grads) == 4:
            used = grads[3][0, :, 0]
            whole = torch.nn.functional.pad(used, (0, 0, 0, len(bias) - len(used)))
            run.grads[self.given.relative_bias] = whole


def _as_bias(by_distance: Tensor, heads: int, for_backward: bool) -> Bias:
    values = by_distance.detach()[None, :heads, None]
    return Bias(values.requires_grad_(for_backward and by_distance.requires_grad), is_relative=True)


class Rotary(Pass):
    def forward(self, run: Forward) -> Kept:
        given, values = self.given, run.values
        x, cos_sin, rows = values[given.x], values[given.turns], values[given.rows]
        spec = RotarySpec(x.shape[0] if rows is None else rows, values[given.width])
        cos_sin = cos_sin if cos_sin.dim() == 2 else cos_sin.flatten(0, 1)
        values[self.out] = out = empty_like(x)
        run.kernels.rotary(spec, x, cos_sin, out)
        return spec, (cos_sin,)

    def backward(self, run: Backward, call: RotarySpec, saved: Saved) -> None:
        grad, spec = run.grads[self.out], RotarySpec(call.rows, call.width, backwards=True)
        run.kernels.rotary(spec, grad, saved[0], x_grad := empty_like(grad))
        run.add(self.given.x, x_grad, spec.rows, spec.width)


class Gate(Pass):
    def __init__(self, step: Step, plan: Plan, earlier: dict[int, Pass]) -> None:
        super().__init__(step, plan, earlier)
        self.is_recomputed = self.feeds_linears

    def forward(self, run: Forward) -> Kept:
        given, values = self.given, run.values
        gate, up, rows = values[given.gate], values[given.up], values[given.rows]
        spec = GateSpec(len(gate) if rows is None else rows, values[given.width], given.activation)
        values[self.out] = product = empty_like(gate)
        run.kernels.gate(spec, gate, up, product, ())
        return spec, (gate, up)

    def recompute(self, run: Backward) -> Tensor:
        """The kernel that takes the product's gradient back to its factors gives it too."""
        (spec, (gate, up)), grad = run.kept[self], run.grads[self.out]
        grads = () if grad is None else (grad, empty_like(gate), empty_like(up))
        run.kernels.gate(spec, gate, up, product := empty_like(gate), grads)
        if grads:
            run.grads[self.given.gate], run.grads[self.given.up] = grads[1:]
            run.grads[self.out] = None
        return product

    def backward(self, run: Backward, call: GateSpec, saved: Saved) -> None:
        self.recompute(run)


class Add(Pass):
    """A residual connection with dropout, or without `x` only dropout."""

    def __init__(self, step: Step, plan: Plan, earlier: dict[int, Pass]) -> None:
        super().__init__(step, plan, earlier)
        terms, later = {self.given.x, self.given.change}, plan.steps[plan.steps.index(step) + 1 :]
        assert not any(terms & other.inputs for other in later), "a sum's terms end in it"

    def forward(self, run: Forward) -> Kept:
        given, values = self.given, run.values
        x, change, rows = values[given.x], values[given.change], values[given.rows]
        dropout = next(run.dropouts) if self.drops else None
        spec = AddSpec(change.shape[0] if rows is None else rows, values[given.width], dropout)
        dtype = change.dtype if x is None or x.dtype == change.dtype else torch.float32
        values[self.out] = out = empty_like(change, dtype)
        run.kernels.add(spec, x, change, out)
        return (spec, change.dtype), ()

    def backward(self, run: Backward, call: tuple[AddSpec, torch.dtype], saved: Saved) -> None:
        (spec, dtype), grad = call, run.grads[self.out]
        run.grads[self.given.x] = run.grads[self.given.change] = grad
        if spec.dropout is not None or grad.dtype != dtype:
            run.grads[self.given.change] = change_grad = empty_like(grad, dtype)
            run.kernels.add(spec, None, grad, change_grad)


class Take(Pass):
    """A gather of rows, as in an embedding."""

    def forward(self, run: Forward) -> Kept:
        given, values = self.given, run.values
        x, numbers = values[given.x], values[given.numbers]
        spec = EmbeddingSpec(values[given.rows], values[given.width], values[given.padding_id])
        values[self.out] = out = empty(
            (numbers.shape[0], capacity(spec.width)), x.dtype, run.device
        )
        run.kernels.embedding_forward(spec, numbers, x, out)
        return (spec, x.shape, x.dtype), (numbers,)

    def backward(
        self, run: Backward, call: tuple[EmbeddingSpec, tuple[int, int], torch.dtype], saved: Saved
    ) -> None:
        (spec, shape, dtype), grad = call, run.grads[self.out]
        if self.given.x not in run.wanted:
            return
        x_grad = empty(shape, dtype, grad.device)
        run.kernels.embedding_backward(spec, saved[0], grad, x_grad)
        run.add(self.given.x, x_grad, *shape)


class Put(Pass):
    """A write to the KV cache."""

    def forward(self, run: Forward) -> Kept:
        cache, slots, x = (run.values[place] for place in vars(self.given).values())
        run.values[self.out] = Steps().put(cache, slots, x.view(len(cache), len(slots), -1))
        return None, ()


PASSES: dict[str, type[Pass]] = {
    "linear": Linear,
    "norm": Norm,
    "head_norm": HeadNorm,
    "attention": Attention,
    "rotary": Rotary,
    "gate": Gate,
    "add": Add,
    "take": Take,
    "put": Put,
}
