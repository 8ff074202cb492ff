"""BART's classifier, on which zero-shot classification is usually built."""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import SequenceClassifierOutput

import ehat_kernels as ek

from ...errors import InputError
from ...spaces import TranslationSubnet
from ...types import Config
from ..families import TWO_STACKS
from ..family import Classifier
from ..input_format import TextFormat
from ..layers.captured import CapturedOutputs
from ..layers.parts import find, place
from ..layers.sizes import SizeLike, TwoStackSizes
from ..layers.sublayers import dropped
from ..two_stacks.family import DECODER
from ..two_stacks.supernet import TwoStackSupernet
from .labelled import ClassifierHead


class Seq2SeqSupernetForSequenceClassification(ClassifierHead, TwoStackSupernet):
    """Both stacks read the text, and the head reads the decoder's state at its last end token."""

    auto_class = "SequenceClassification"
    model_types = tuple(name for name, family in TWO_STACKS.items() if family.classifier)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        width = self._shape.decoder_width
        place(self, str(self._classifier.pooler), ek.SlicedLinear(width, width))
        place(self, self._classifier.output, ek.SlicedLinear(width, config.num_labels))
        self.post_init()

    @property
    def _classifier(self) -> Classifier:
        assert self.family.classifier is not None
        return self.family.classifier

    @property
    def input_format(self) -> TextFormat:
        return TextFormat(
            vocab_size=self.config.vocab_size,
            max_length=self.max_length,
            pad_id=self.config.pad_token_id,
            end_id=self.config.eos_token_id,
        )

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        subnet: TranslationSubnet | TwoStackSizes | None = None,
        num_examples: SizeLike | None = None,
        captured: CapturedOutputs | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> SequenceClassifierOutput | tuple[Tensor, ...]:
        """Takes a padded batch. Only its first `num_examples` sequences count in the loss."""
        sizes, end = self.sizes_for(subnet), self.config.eos_token_id
        self._check_no_states(output_hidden_states)
        memories = self._encode(input_ids, attention_mask, sizes, captured)
        up_to_the_end = (input_ids == end).flip(1).cumsum(1).flip(1) > 0
        if input_ids.is_cpu and num_examples is None and not up_to_the_end[:, 0].all():
            raise InputError(f"a text lacks the end token {end}, at which the classifier reads")
        shifted = F.pad(input_ids[:, :-1], (1, 0), value=self.start_token)
        rows = self._decode(shifted, up_to_the_end, memories, sizes.decoder, captured, read="last")
        width, table = sizes.decoder.hidden_size, self._classifier
        pooled = table.activation(find(self, str(table.pooler))(rows.x, width, in_features=width))
        logits = self.class_layer(dropped(pooled, sizes.decoder.head_dropout), in_features=width)
        loss = self._checked_loss([logits], labels, num_examples, captured)
        return self._returned(SequenceClassifierOutput(loss=loss, logits=logits), return_dict)

    def _dropout_keys(self, side: str) -> Mapping[str, str]:
        head = {"head": "classifier_dropout"} if side == DECODER else {}
        return {**super()._dropout_keys(side), **head}

    def _head_costs(self, width: int, length: int) -> tuple[int, int]:
        outputs = width + self.config.num_labels
        return (width + 1) * outputs, width * outputs
