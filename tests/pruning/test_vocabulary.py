"""A trimmed vocabulary, as transformers loads it again."""

import pytest
import tokenizers
import torch
import transformers
from tokenizers.trainers import BpeTrainer, UnigramTrainer, WordPieceTrainer

import ehat
from ehat.pruning.vocabulary import trim_vocabulary

MINE = ["the ship sailed on", "a fine film about the sea", "the film sailed"] * 9
OTHERS = ["корабль плыл по морю", "хороший фильм про море", "quixotic jazz vows"] * 9
SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]


def trained(kind):
    models, splitters = tokenizers.models, tokenizers.pre_tokenizers
    model, splitter, trainer = {
        "BPE": (
            models.BPE(unk_token="<unk>"),
            splitters.ByteLevel(),
            BpeTrainer(special_tokens=SPECIALS),
        ),
        "WordPiece": (
            models.WordPiece(unk_token="<unk>"),
            splitters.Whitespace(),
            WordPieceTrainer(special_tokens=SPECIALS),
        ),
        "Unigram": (
            models.Unigram(),
            splitters.Metaspace(),
            UnigramTrainer(special_tokens=SPECIALS, unk_token="<unk>"),
        ),
    }[kind]
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = splitter
    tokenizer.train_from_iterator(MINE + OTHERS, trainer)
    tokenizer.add_special_tokens(["<end>"])  # whose id must move
    ends = [(name, tokenizer.token_to_id(name)) for name in ("<s>", "<end>")]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A <end>", None, ends)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>", eos_token="<end>"
    )


@pytest.mark.parametrize("kind", ["BPE", "WordPiece", "Unigram"])
def test_known_texts_get_the_same_answers_and_others_are_still_read(kind, tmp_path):
    tokenizer = trained(kind)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    ids = {"pad_token_id": 1, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.BertConfig(
        vocab_size=len(tokenizer), initializer_range=0.5, **sizes, **ids
    )
    model = ehat.SupernetForSequenceClassification(config).eval()
    trimmed = trim_vocabulary(tokenizer, model, tokenizer(MINE)["input_ids"])
    trimmed.applied_to(model).save_export(tmp_path)
    trimmed.tokenizer.save_pretrained(tmp_path)

    small = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    reloaded = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert len(reloaded) == small.config.vocab_size < len(tokenizer) == model.config.vocab_size
    assert reloaded.convert_ids_to_tokens(small.config.eos_token_id) == "<end>"
    theirs, ours = (read(MINE, padding=True, return_tensors="pt") for read in (tokenizer, reloaded))
    torch.testing.assert_close(small(**ours).logits, model(**theirs).logits)
    for text in OTHERS[:3]:
        pieces, before = reloaded.tokenize(text), tokenizer.tokenize(text)
        assert "<unk>" not in pieces
        assert "".join(pieces).replace("##", "") == "".join(before).replace("##", "")


def test_a_text_is_read_again_with_the_place_of_each_old_piece():
    vocab = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "film", "s", "ship"]
    vocab += ["##h", "##i", "##p"]
    tokenizer = transformers.BertTokenizer(vocab={piece: n for n, piece in enumerate(vocab)})
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = ehat.SupernetForTokenClassification(transformers.BertConfig(vocab_size=12, **sizes))
    trimmed = trim_vocabulary(tokenizer, model, tokenizer(["the film"] * 2)["input_ids"])
    ids, places = trimmed.reread(tokenizer("the ship film")["input_ids"], tokenizer, 20)
    pieces = trimmed.tokenizer.convert_ids_to_tokens(ids)
    assert pieces == ["[CLS]", "the", "s", "##h", "##i", "##p", "film", "[SEP]"]
    assert [pieces[place] for place in places] == ["[CLS]", "the", "s", "film", "[SEP]"]
