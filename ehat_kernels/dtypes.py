"""The dtypes that the kernels serve, by the numbers that csrc gives them."""

import torch

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
