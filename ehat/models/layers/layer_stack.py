"""A stack of layers, and the one loop that runs them."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from ...spaces.architecture import StackUnits
from .captured import CapturedOutputs, HiddenState
from .launch_plan import Call, chain_of
from .layer import NO_EXTRAS, Layer, LayerExtras
from .packing import PackedBatch, Rows, Tokens
from .rotary import Rotary
from .sizes import SizeLike, Sizes


class LayerStack(nn.Module):
    """The layers of an encoder or a decoder. A subclass adds the embeddings and any final norm."""

    max_length: int
    has_relative_bias = False
    shows_final_norm = True  # in its last hidden state, as transformers' class does
    rotaries: Sequence[Rotary] = ()
    # In a model that was cut from its teacher: the layer of that which has each one's input.
    teacher_layers: Mapping[int, int] = {}
    first_state = 0  # its key among a pass's captured states, which another stack may share

    @property
    def blocks(self) -> Sequence[Layer]:
        raise NotImplementedError

    def finish(self, x: Tensor, width: SizeLike, rows: SizeLike | None = None) -> Tensor:
        """The norm after the last layer, if there is one."""
        raise NotImplementedError

    def relative_bias(self, heads: SizeLike, keys: int) -> Tensor:
        raise NotImplementedError

    @property
    def head_bias(self) -> Tensor | None:
        """The table of [buckets, heads] that all its layers read, if there is one."""
        return None

    def match_layers(self, kept: StackUnits, teacher_depth: int) -> None:
        """A layer without attention has no match: the teacher has its input only in the middle of
        a layer."""
        matched = {number: layer for number, layer in enumerate(kept) if kept[layer][0]}
        self.teacher_layers = matched | {len(kept): teacher_depth}

    def with_positions(self, tokens: Tokens, positions: Tensor | None) -> Tokens:
        """The tokens, with what tells the layers where each one stands."""
        if self.rotaries and positions is not None:
            cos_sin = {rotary: rotary.cos_sin(positions) for rotary in self.rotaries}
            return tokens._replace(cos_sin=cos_sin)
        return tokens._replace(bias=self.relative_bias) if self.has_relative_bias else tokens

    def _tokens_of(self, x: Tensor, batch: PackedBatch, sizes: Sizes) -> Tokens:
        """What the layers know of a batch whose embeddings are `x`."""
        return Tokens(sizes.hidden_size, *batch.packing)

    def calls(
        self,
        sizes: Sizes,
        tokens: Tokens,
        extras: Mapping[int, LayerExtras] | None,
        positions: Tensor | None,
    ) -> Iterator[Call]:
        """Each layer's call. Only the last is told which rows are read."""
        tokens = self.with_positions(tokens, positions)
        layers, last, whole = self.blocks, max(sizes.layers), tokens._replace(read=None)
        for number, size in sizes.layers.items():
            extra = extras[number] if extras else NO_EXTRAS
            yield Call(layers[number], size, tokens if number == last else whole, extra)

    @torch.compiler.disable  # or each subnet would be compiled anew, with its sublayers in parts
    def run_layers(
        self,
        x: Tensor,
        sizes: Sizes,
        tokens: Tokens,
        extras: Mapping[int, LayerExtras] | None = None,
        inputs: dict[int, Tensor] | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """Runs the subnet's layers, and puts each one's input into `inputs`."""
        calls = [*self.calls(sizes, tokens, extras, positions)]
        chain = chain_of(x, calls) if inputs is None and tokens.distances is None else None
        if chain and (out := chain(x)) is not None:
            return out
        for number, (layer, size, layer_tokens, extra) in zip(sizes.layers, calls, strict=True):
            if inputs is not None:
                inputs[number] = x
            x = layer(x, size, layer_tokens, extra) if extras else layer(x, size, layer_tokens)
            if tokens.after_first_layer and layer is calls[0].layer:
                x = tokens.after_first_layer(x)
        return x

    def run_packed(
        self,
        x: Tensor,
        batch: PackedBatch,
        sizes: Sizes,
        captured: CapturedOutputs | None = None,
        with_states: bool = False,
        extras: Mapping[int, LayerExtras] | None = None,
        positions: Tensor | None = None,
    ) -> Rows:
        """Runs from the embeddings to the rows that are read."""
        width, inputs = sizes.hidden_size, dict[int, Tensor]()
        # A query that is taken out of its sequence would lose its place, unless it is the last.
        options = self.blocks[last := max(sizes.layers)].layer_config.attention_options
        needs_places = (options.causal or options.window is not None) and not batch.reads_last
        tokens = self._tokens_of(x, batch, sizes)
        runs_all = with_states or self.has_relative_bias or needs_places or bool(tokens.distances)
        runs_all |= sizes.layers[last].num_heads == 0  # it is attention that drops the others
        tokens = tokens if runs_all else tokens._replace(read=batch.selection)
        keeps_inputs = with_states or captured is not None
        x = self.run_layers(x, sizes, tokens, extras, inputs if keeps_inputs else None, positions)
        unnormed, x = x, self.finish(x, width, tokens.after_reading().rows)
        rows = batch.read_rows(batch.selection.take(x) if runs_all and batch.selection else x)
        if captured is not None:
            starts = batch.packing.starts
            states = {n: HiddenState(inputs[n], starts, width) for n in list(inputs)[1:]}
            states[len(self.blocks)] = HiddenState(rows.x, rows.packing.starts, width)
            if matched := self.teacher_layers:
                states = {matched[n]: state for n, state in states.items() if n in matched}
            captured.states |= {self.first_state + n: state for n, state in states.items()}
        last_state = x if self.shows_final_norm else unnormed
        return rows._replace(hidden_states=(*inputs.values(), last_state)) if with_states else rows
