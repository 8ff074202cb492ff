"""Attention in the manner of FlashAttention-2: tiles of scores, and an online softmax.

The `fixed_*` files serve the common head sizes, and the `general_*` files all others.
`launchers.py` chooses between them.
"""
