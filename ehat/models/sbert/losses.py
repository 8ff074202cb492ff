"""An embedder's losses, on vectors of [pairs, 2, size]. Only the pairs `in_use` count."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .module_files import EmbedderConfig
from .pooling import paired_similarities, similarities

_COSINE_SCALE = 20.0  # sentence-transformers' default


def scale_of(embedder: EmbedderConfig) -> float:
    """The factor that makes logits of similarities."""
    is_normalised = embedder.similarity == "cosine" or embedder.steps[-1:] == [None]
    return _COSINE_SCALE if is_normalised else 1.0


def ranking_loss(
    vectors: Tensor, labels: Tensor, in_use: Tensor | None, embedder: EmbedderConfig
) -> Tensor:
    """CoSENT (Su, 2022). It needs only the labels' order, so they may have any range."""
    with torch.autocast(vectors.device.type, enabled=False):
        scores = paired_similarities(vectors[:, 0], vectors[:, 1], embedder.similarity)
    scores = scores * scale_of(embedder)
    is_below = labels[:, None] < labels
    if in_use is not None:
        is_below &= in_use[:, None] & in_use
    excess = (scores[:, None] - scores).where(is_below, -torch.inf)
    return F.pad(excess.flatten(), (1, 0)).logsumexp(0)


def in_batch_loss(
    vectors: Tensor, texts: Tensor, in_use: Tensor | None, embedder: EmbedderConfig
) -> Tensor:
    """The in-batch negatives loss (MultipleNegativesRankingLoss). `texts` holds the ids: a pair
    that shares a text with another is no negative for it."""
    with torch.autocast(vectors.device.type, enabled=False):
        scores = similarities(vectors[:, 0], vectors[:, 1], embedder.similarity)
    is_hidden = (texts[:, None] == texts).all(3).any(2)
    is_hidden = is_hidden if in_use is None else is_hidden | ~in_use
    is_partner = torch.eye(len(scores), dtype=torch.bool, device=scores.device)
    logits = (scores * scale_of(embedder)).where(is_partner | ~is_hidden, -torch.inf)
    losses = -logits.log_softmax(1).diagonal()
    return losses.mean() if in_use is None else (losses * in_use).sum() / in_use.sum()
