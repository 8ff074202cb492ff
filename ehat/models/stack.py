"""A supernet with one stack of layers: a body, chosen by the model type, under a task's head."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..errors import InputError
from ..spaces import Subnet
from .configs import check_supported
from .families.bert import BertBody
from .families.gpt2 import Gpt2Body, NeoBody
from .families.roberta import RobertaBody
from .layer import Block
from .packing import Read, Rows
from .sizes import DropoutRates, Sizes, sizes_of
from .supernet import Supernet, beside, check_matrix
from .trace import Trace
from .transformer import Body

ENCODERS: dict[str, type[Body]] = {
    "bert": BertBody,
    "roberta": RobertaBody,
    "xlm-roberta": RobertaBody,
}
DECODERS: dict[str, type[Body]] = {"gpt2": Gpt2Body, "gpt_neo": NeoBody}


class StackSupernet(Supernet):
    bodies = ENCODERS | DECODERS
    # Tied output layers, and the constant masks that old GPT checkpoints store.
    _keys_to_ignore_on_load_unexpected = [  # noqa: RUF012
        r"\.decoder\.(weight|bias)$",
        r"^lm_head\.weight$",
        r"\.attn\.(attention\.)?(masked_)?bias$",
    ]

    def __init__(self, config: Any) -> None:
        if config.model_type not in self.bodies:
            raise InputError(
                f"the model type is {config.model_type!r}, but {type(self).__name__} takes "
                f"{', '.join(self.bodies)}"
            )
        if self.token_labels and not getattr(config, "tie_word_embeddings", True):
            raise InputError("the model has tie_word_embeddings off, but eHAT's are always tied")
        is_causal = [config.model_type in DECODERS, None]
        check_supported(
            config, is_encoder_decoder=[False], add_cross_attention=[False], is_causal=is_causal
        )
        super().__init__(config)
        body = self.bodies[config.model_type](config)
        self.base_model_prefix, self.token_types = body.prefix, body.token_types
        self.add_module(body.prefix, body)

    @property
    def body(self) -> Any:
        return getattr(self, self.base_model_prefix)

    @property
    def full_subnet(self) -> Subnet:
        return self.body.full_subnet

    @property
    def max_length(self) -> int:
        return self.body.max_length

    def blocks(self, subnet: Subnet | None = None) -> Sequence[Block]:
        return [
            self.body.blocks[shape.layer] for shape in (subnet or self.full_subnet).layer_shapes()
        ]

    def get_input_embeddings(self) -> nn.Embedding:
        return self.body.word_table

    def set_input_embeddings(self, table: nn.Embedding) -> None:
        """Takes over the table's weight, as `resize_token_embeddings` needs."""
        own = self.body.word_table
        own.weight, own.num_embeddings = table.weight, table.num_embeddings

    def _head_costs(self, hidden: int, length: int) -> tuple[int, int]:
        """The head's parameters and multiply-adds."""
        raise NotImplementedError

    def _count_parameters(self, subnet: Subnet, embeddings: bool) -> int:
        head, _ = self._head_costs(subnet.hidden_size, 0)
        return self.body.count_parameters(subnet, embeddings) + head

    def _count_macs(self, subnet: Subnet, length: int, output_layer: bool) -> int:
        _, head = self._head_costs(subnet.hidden_size, length)
        return self.body.count_macs(subnet, length) + head * output_layer

    def sizes_of(self, subnet: Subnet, with_dropout: bool) -> Sizes:
        rates = self.body.dropout_rates() if with_dropout else DropoutRates()
        return sizes_of(subnet, self.full_subnet, rates)

    def _resize_config(self, config: Any, subnet: Subnet) -> None:
        self.body.resize_config(config, subnet)

    def _encode(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        token_type_ids: Tensor | None,
        sizes: Sizes,
        read: Read,
        trace: Trace | None,
        output_hidden_states: bool | None,
    ) -> Rows:
        check_matrix("input_ids", input_ids)
        mask = beside(input_ids, "attention_mask", attention_mask, 1)
        if token_type_ids is not None:
            beside(input_ids, "token_type_ids", token_type_ids, 0)
        with_states = self._wants_states(output_hidden_states)
        return self.body(input_ids, mask, token_type_ids, sizes, read, trace, with_states)
