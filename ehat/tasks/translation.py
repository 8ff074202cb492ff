"""Translation with HAT's encoder-decoder, scored by its loss and by sacrebleu."""

import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import cast

import transformers

from ..data.examples import Dataset
from ..data.readers.parallel_files import find_sides, read_pairs
from ..data.readers.text_files import read_lines
from ..data.tokenising import bounded
from ..data.vocabulary import SPECIALS, Dictionary, Subwords, Vocabularies
from ..errors import InputError
from ..evaluation.dev_set import DevSet
from ..limits import MAX_POSITIONS
from ..models.hat.config import hat_config
from ..models.hat.options import REGULARISERS, HatOptions
from ..models.heads.translation import SupernetForTranslation
from ..models.loading import load_model, stored_config
from ..models.supernet import Supernet
from ..spaces import hat_format
from ..spaces.search_space import parse_space
from ..types import Batch, Config, Record
from .base.served_tokenizer import batches_from_text, save_for_serving
from .base.task import Loaded, Task


class Translation(Task[Vocabularies]):
    default_beams, generated_metrics = 5, ("bleu",)
    _longest_source = MAX_POSITIONS
    model_class = SupernetForTranslation
    typical_length = 30  # as in HAT's published counts
    defaults = {  # HAT's recipe for IWSLT
        "model_name_or_path": None,
        "max_seq_length": 1024,
        "max_tokens": 4096,
        "learning_rate": 0.0005,
        "lr_scheduler_type": "inverse_sqrt",
        "warmup_steps": 4000,
        "adam_beta2": 0.98,
        "adam_epsilon": 1e-08,
        "max_grad_norm": 25.0,
        "early_stopping_patience": 0,
        "eval_smallest": True,
    }

    def load_start(
        self, name: str | None, pretrained: bool, tokenizer_name: str | None
    ) -> Loaded[Vocabularies]:
        if name is not None:
            model, words, _ = self.load_trained(name, tokenizer_name)
            self._apply_options(model.config, name)
            return Loaded(model if pretrained else SupernetForTranslation(model.config), words, [])
        shards = find_sides(self.options, "train")
        if tokenizer_name is not None:
            words = self._words_in(Path(tokenizer_name))
        elif shards[0].dictionary_files:
            words = shards[0].dictionaries()
        else:
            files = [file for sides in shards for file in sides]
            words = Vocabularies(*[Subwords.train(files, self.options.vocab_size)] * 2)
        config = hat_config(self.architecture, len(words.target), len(words.source), "the settings")
        symbols = [getattr(side, "symbols", None) for side in words]
        if config.share_all_embeddings and symbols[0] != symbols[1]:
            raise InputError("share-all-embeddings needs one dictionary for both languages")
        return Loaded(SupernetForTranslation(config), words, [])

    def load_trained(self, name: str, tokenizer_name: str | None) -> Loaded[Vocabularies]:
        if Path(name).is_file():
            model = SupernetForTranslation.from_hat_checkpoint(name)
        else:
            model, _ = load_model(SupernetForTranslation, name, config=stored_config(name))
        words = self._words_in(Path(tokenizer_name or name))
        sizes = model.config.source_vocab_size, model.config.vocab_size
        for side, own, size in zip(("source", "target"), words, sizes, strict=True):
            if len(own) != size:
                raise InputError(
                    f"the {side} vocabulary has {len(own)} entries, but {name} needs {size}"
                )
        return Loaded(model, words, [])

    def train_data(self, tokenizer: Vocabularies) -> dict[str, Dataset]:
        found = find_sides(self.options, "train")
        shards = [part for sides in found for part in sides.parts()]
        if len(shards) > len(found) > 1:
            raise InputError("with shards in a:b, give train1 and its like folders of their own")
        return {
            "train" if len(shards) == 1 else f"{number}-{sides.source.parent.name}": read_pairs(
                sides, tokenizer, self.max_length, True
            )
            for number, sides in enumerate(shards, 1)
        }

    def dev_sets(self, tokenizer: Vocabularies) -> dict[str, DevSet]:
        (sides,) = find_sides(self.options, self.options.split)
        self.files_found += sides.files
        return {"": DevSet(read_pairs(sides, tokenizer, self.max_length, False), None, {})}

    def fit_length(self, model: Supernet, tokenizer: Vocabularies, is_chosen: bool) -> None:
        self.max_length = min(self.max_length, model.max_length)
        self._longest_source = cast(SupernetForTranslation, model).max_prompt_length

    def export_tokenizer(
        self, tokenizer: Vocabularies, model: Supernet, folder: Path
    ) -> list[Batch]:
        tokenizer.save_pretrained(folder)
        source, target = (words.standalone() for words in tokenizer)
        if source.to_str() != target.to_str():
            target.save(str(folder / "target_tokenizer.json"))
        roles = "bos_token", "pad_token", "eos_token", "unk_token"
        wrapped = transformers.PreTrainedTokenizerFast(
            tokenizer_object=source,
            model_input_names=["input_ids", "attention_mask"],
            model_max_length=model.max_length,
            split_special_tokens=True,
            **dict(zip(roles, SPECIALS, strict=True)),
        )
        save_for_serving(wrapped, model, folder)
        encode = partial(self.encode_texts, tokenizer=tokenizer)
        return batches_from_text(model, self.max_length, encode, folder)

    def encode_texts(
        self, texts: Sequence[Sequence[str]], tokenizer: Vocabularies
    ) -> list[list[int]]:
        return tokenizer.source.encode([text for (text,) in texts])

    def encode_prompts(self, lines: Sequence[str], tokenizer: Vocabularies) -> list[list[int]]:
        words = tokenizer.source
        parts = [bounded(x, self._longest_source, lambda t: words.encode([t])[0]) for x in lines]
        return [ids if len(ids) > 1 else [] for ids in words.encode(parts)]

    def load_teacher(self, name: str, tokenizer: Vocabularies) -> Supernet:
        teacher, own, _ = self.load_trained(name, None)
        for theirs, ours in zip(own, tokenizer, strict=True):
            if theirs.standalone().get_vocab() != ours.standalone().get_vocab():
                raise InputError(f"the teacher {name} has another vocabulary than the model")
        return teacher

    def decode_result(self, ids: Sequence[int], tokenizer: Vocabularies) -> str:
        return str(tokenizer.target.decode(ids))

    def score_generated(
        self, tokenizer: Vocabularies, generate: Callable[[list[list[int]]], list[str]]
    ) -> Record:
        from sacrebleu.metrics import BLEU

        (sides,), words = find_sides(self.options, self.options.split), tokenizer.target
        pairs = read_pairs(sides, tokenizer, self.max_length, False)
        if sides.is_binarised:  # an unknown word must not match an unknown word
            texts = (words.decode(pairs[i]["labels"]) for i in range(len(pairs)))
            references = [text.replace("<unk>", "<<unk>>") for text in texts]
        else:
            references = list(map(words.readable, read_lines(sides.target)))[: len(pairs)]
        sources = (pairs[i]["input_ids"].tolist() for i in range(len(pairs)))
        translations = generate([ids if len(ids) > 1 else [] for ids in sources])
        bleu = BLEU(tokenize=_bleu_tokenizer(references, words.is_tokenised), force=True)
        score = bleu.corpus_score(translations, [references]).score
        return {"bleu": score, "bleu_signature": str(bleu.get_signature())}

    def _words_in(self, folder: Path) -> Vocabularies:
        """A checkpoint of HAT's has none, and takes those of the binarised data."""
        if folder.is_dir() and (words := Vocabularies.stored_in(folder)):
            return words
        languages = self.options.source_lang, self.options.target_lang
        data = folder if folder.is_dir() else Path(*self.options.shards[:1])
        if all(languages) and (data / f"dict.{languages[0]}.txt").exists():
            return Vocabularies(*(Dictionary(data / f"dict.{name}.txt") for name in languages))
        if self.options.data_dir and (sides := find_sides(self.options, "*")[0]).dictionary_files:
            return sides.dictionaries()
        raise InputError(f"{folder} has no vocabulary; give its binarised folder as --data_dir")

    def _apply_options(self, config: Config, name: str) -> None:
        """To a model that exists, whose shape they must not contradict."""
        wanted = asdict(HatOptions.from_hat(vars(config) | self.architecture))
        for key in {spec.name for spec in fields(HatOptions)} & self.architecture.keys() - {"arch"}:
            if key not in REGULARISERS and wanted[key] != getattr(config, key):
                raise InputError(f"{key} is {wanted[key]}, but {name} has {getattr(config, key)}")
            setattr(config, key, wanted[key])
        if choices := {k: v for k, v in self.architecture.items() if k in hat_format.SPACE_KEYS}:
            config.ehat_space = parse_space(choices, "the settings").to_dict()


def _bleu_tokenizer(references: Sequence[str], is_tokenised: bool) -> str:
    """Some scripts put no spaces between words. They are known by their letters, since a corpus's
    file suffix may be anything."""
    text = " ".join(references[:1000])
    han = len(re.findall("[\u3400-\u9fff]", text))
    # Thai, Lao, Myanmar, Khmer and kana
    others = len(re.findall("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff]", text))
    has_words = is_tokenised and len(text) < 8 * len(text.split())
    if han + others < len(text) / 4 or has_words:
        return "none" if is_tokenised else "13a"
    return "zh" if han > 10 * others else "char"
