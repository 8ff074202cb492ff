"""CamemBERT (Martin et al., 2020): RoBERTa for French, down to its weights' names."""

from dataclasses import replace

from . import roberta

FAMILY = replace(roberta.FAMILY, model_types=("camembert",))
