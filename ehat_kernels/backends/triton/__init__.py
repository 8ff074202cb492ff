"""The Triton kernels. They read every `Size` on the device, and never wait for it."""

from .adamw import adamw
from .attention import attention_backward, attention_forward
from .cross_entropy import cross_entropy
from .dropout import dropout
from .embedding import embedding_backward, embedding_forward
from .launch import device_type
from .layer_norm import layer_norm_backward, layer_norm_forward
from .linear import linear_forward, linear_input_grad, linear_parameter_grads

__all__ = [
    "adamw",
    "attention_backward",
    "attention_forward",
    "cross_entropy",
    "device_type",
    "dropout",
    "embedding_backward",
    "embedding_forward",
    "layer_norm_backward",
    "layer_norm_forward",
    "linear_forward",
    "linear_input_grad",
    "linear_parameter_grads",
]
