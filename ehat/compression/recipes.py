"""What differs between kinds of model in how a student is trained."""

from typing import NamedTuple

from ..models.supernet import Supernet

_HIDDEN_WEIGHT = 10.0  # at 3, a classifier's noisy outputs undid a part of its fit
_RELATIVE_HIDDEN_WEIGHT = 30.0  # for a pre-norm stream


class Recipe(NamedTuple):
    hidden_weight: float
    rate_share: float = 1.0
    full_rate_updates: int = 1000  # fewer cannot mend what such a rate does to a good fit
    least_trial_updates: int = 12  # fewer would rank shapes by chance
    adam_beta1: float = 0.9
    scales_rates: bool = False
    has_views: bool = False  # none of which comes again, so the teacher's outputs are not kept


def recipe_for(source: Supernet) -> Recipe:
    if source.reads_images:  # few of which overfit at the full rate, and a classifier at half of it
        rate_share = 0.25 if source.class_names else 0.5
        return Recipe(_HIDDEN_WEIGHT, rate_share, has_views=True)
    if source.is_encoder_decoder and source.is_language_model:
        hidden_weight = _RELATIVE_HIDDEN_WEIGHT if source.pre_norm else _HIDDEN_WEIGHT
        return Recipe(hidden_weight, adam_beta1=0.7, scales_rates=True)
    hidden_weight = 0.0 if source.pre_norm else _HIDDEN_WEIGHT  # SmolLM2 gained next to nothing
    if source.is_language_model:  # which forgets at the rate that suits the others
        return Recipe(hidden_weight, rate_share=0.5, full_rate_updates=250, least_trial_updates=60)
    if source.is_embedder and not source.pre_norm:  # whose vectors are a steady target
        return Recipe(2 * hidden_weight, rate_share=2.5)
    return Recipe(hidden_weight)
