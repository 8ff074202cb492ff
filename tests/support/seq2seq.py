"""Tiny encoder-decoders, made by transformers."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import ehat

LETTERS = "abcdefghijklmnopqrstuvwxy"
PAD, END, UNKNOWN, BEGIN = range(4)
_TOKENS = {"vocab_size": 30, "pad_token_id": PAD, "eos_token_id": END, "d_model": 24}
# Few buckets, so that short texts reach beyond them.
_T5 = {"num_layers": 3, "num_heads": 4, "d_kv": 8, "d_ff": 40, "decoder_start_token_id": PAD}
_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 6}
_T5 |= {"dropout_rate": 0.0}
_BART = {"max_position_embeddings": 40, "dropout": 0.0, "bos_token_id": BEGIN}
_BART |= {"forced_eos_token_id": END}
for _side in "encoder", "decoder":
    _BART |= {f"{_side}_layers": 3, f"{_side}_attention_heads": 4, f"{_side}_ffn_dim": 40}
KINDS = {
    "t5": ("t5", _T5),
    "flan": ("t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "bart": ("bart", _BART | {"decoder_start_token_id": END}),
    "marian": (
        "marian",
        _BART
        | {"decoder_start_token_id": PAD, "activation_function": "swish", "scale_embedding": True},
    ),
}
FREE = ehat.TranslationSubnet(
    encoder_width=24,
    encoder_heads=[2, 3],
    encoder_ffn_sizes=[40, 9],
    decoder_width=24,
    decoder_heads=[1, 4],
    cross_heads=[3, 2],
    decoder_ffn_sizes=[16, 33],
    kept_encoder_layers=[1, 2],
    kept_decoder_layers=[0, 2],
)


def tiny_config(kind, **changes):
    model_type, keys = KINDS[kind]
    return transformers.AutoConfig.for_model(model_type, **_TOKENS | keys | changes)


def tiny_tokenizer():
    """Its words are the letters a to y."""
    words = ["<pad>", "</s>", "<unk>", "<s>", *LETTERS]
    rules = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    rules.pre_tokenizer, rules.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece()
    rules.post_processor = processors.TemplateProcessing(
        "$A </s>", "$A </s> $B </s>", [("</s>", END)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=rules,
        model_input_names=["input_ids", "attention_mask"],
        model_max_length=40,
        **{"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"},
    )


def save_source(kind, folder, head="Seq2SeqLM", **changes):
    """Saves transformers' model, whose every weight is random so that a lost one shows."""
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(tiny_config(kind, **changes))
    if kind == "flan":
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    for name, x in [*model.named_parameters(), *model.named_buffers()]:
        if "embed_positions" not in name or kind != "marian":
            torch.nn.init.normal_(x, float(x.dim() == 1 and name.endswith("weight")), 0.25)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    tokenizer_class = {"tokenizer_class": "PreTrainedTokenizerFast"}  # whatever the family's is
    model.config.update(tokenizer_class)
    model.config.save_pretrained(folder)
    return getattr(transformers, f"AutoModelFor{head}").from_pretrained(folder)


def texts(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    rows = (torch.randint(len(LETTERS), [3 + n % 6], generator=generator) for n in range(count))
    return [" ".join(LETTERS[n] for n in row) for row in rows]


def tiny_batch(count=3, seed=0, **options):
    """Sources and targets of unlike lengths."""
    tokenizer = tiny_tokenizer()
    batch = tokenizer(texts(count, seed), padding=True, return_tensors="pt", **options)
    labels = tokenizer(texts(9, seed + 1)[: -count - 1 : -1], padding=True, return_tensors="pt")
    return {**batch, "labels": labels.input_ids.where(labels.attention_mask > 0, -100)}
