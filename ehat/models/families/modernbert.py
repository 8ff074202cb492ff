"""ModernBERT (Warner et al., 2024): rotary positions, a gated FFN, and windows in most layers."""

from collections.abc import Sequence

from ...types import Config
from ..family import Classifier, Family, MaskedLmHead, Transform, is_sliding, keep_layer_types
from ..layers.parts import LayerTable, Linear
from ..layers.rotary import Rotary


def _window(config: Config, layer: int) -> int | None:
    return config.local_attention // 2 + 1 if is_sliding(config, layer) else None


def _rotary(config: Config, layer: int) -> Rotary:
    return Rotary.of(config, config.rope_parameters[config.layer_types[layer]])


def _period(is_local: Sequence[bool]) -> int | None:
    """Every how many layers one is global, if so. transformers 4, TEI and vLLM know only that."""
    period = [*is_local[1:], False].index(False) + 1
    return period if all(x == bool(n % period) for n, x in enumerate(is_local)) else None


def _keep_layers(config: Config, layers: Sequence[int]) -> None:
    if period := _period([is_sliding(config, layer) for layer in layers]):
        config.global_attn_every_n_layers = period
    keep_layer_types(config, layers)


def _stock_layers(config: Config, wanted: Sequence[int], among: Sequence[int]) -> list[int]:
    def overlap(layers: list[int]) -> int:
        return len({*wanted}.intersection(layers))

    if _period([is_sliding(config, layer) for layer in wanted]):
        return [*wanted]
    candidates = []
    for period in range(1, len(wanted) + 1) if not is_sliding(config, 0) else ():
        best = {1: [0]}  # by their number
        for layer in sorted({*among} - {0}):
            for count, layers in [*best.items()]:
                if is_sliding(config, layer) == bool(count % period):
                    best[count + 1] = max([*layers, layer], best.get(count + 1, []), key=overlap)
        candidates.append(best.get(len(wanted), []))
    return max(candidates, key=overlap, default=[])


FAMILY = Family(
    model_types=("modernbert",),
    prefix="model",
    backbone={
        "tokens": "embeddings.tok_embeddings",
        "embedding_norm": "embeddings.norm",
        "layers": "layers",
        "final_norm": "final_norm",
    },
    layer=LayerTable(
        "gain",
        attention_norm="attn_norm",
        qkv=Linear("attn.Wqkv", bias=False),
        out=Linear("attn.Wo", bias=False),
        ffn_norm="mlp_norm",
        gate_up=Linear("mlp.Wi", bias=False),
        down=Linear("mlp.Wo", bias=False),
    ),
    classifier=Classifier("classifier", pooling="classifier_pooling"),
    masked_lm_head=MaskedLmHead(
        bias="decoder", dense="head.dense", norm="head.norm", tied="decoder", activation="gelu"
    ),
    transform=Transform(dense="head.dense", norm="head.norm"),
    span_output="classifier",
    pre_norm=True,
    has_first_norm=False,
    window=_window,
    rotary=_rotary,
    keep_layers=_keep_layers,
    stock_layers=_stock_layers,
    activation="hidden_activation",
    norm_eps="norm_eps",
    dropout={
        "embedding": "embedding_dropout",
        **dict.fromkeys(("attention", "output"), "attention_dropout"),
        "activation": "mlp_dropout",
        "SequenceClassification": "classifier_dropout",
        "TokenClassification": "classifier_dropout",
        "QuestionAnswering": "classifier_dropout",
    },
    supported={
        **{f"{part}_bias": [False] for part in ("norm", "attention", "mlp", "classifier")},
        "decoder_bias": [True],
        "classifier_activation": ["gelu"],
        "sparse_prediction": [False],
    },
)
