"""Translation with HAT's encoder-decoder, scored by its loss and by sacrebleu."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, fields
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
from ..evaluation.text_metrics import bleu_scores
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
    model_class = SupernetForTranslation
    generated_metrics = ("bleu",)
    _longest_source = MAX_POSITIONS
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
            model, vocabs, _ = self.load_trained(name, tokenizer_name)
            self._apply_options(model.config, name)
            return Loaded(model if pretrained else SupernetForTranslation(model.config), vocabs, [])
        shards = find_sides(self.options, "train")
        if tokenizer_name is not None:
            vocabs = self._vocabs_in(Path(tokenizer_name))
        elif shards[0].dictionary_files:
            vocabs = shards[0].dictionaries()
        else:
            files = [file for sides in shards for file in sides]
            vocabs = Vocabularies(*[Subwords.train(files, self.options.vocab_size)] * 2)
        source, target = vocabs
        config = hat_config(self.architecture, len(target), len(source), "the settings")
        symbols = [getattr(side, "symbols", None) for side in vocabs]
        if config.share_all_embeddings and symbols[0] != symbols[1]:
            raise InputError("share-all-embeddings needs one dictionary for both languages")
        return Loaded(SupernetForTranslation(config), vocabs, [])

    def load_trained(self, name: str, tokenizer_name: str | None) -> Loaded[Vocabularies]:
        if Path(name).is_file():
            model = SupernetForTranslation.from_hat_checkpoint(name)
        else:
            model, _ = load_model(SupernetForTranslation, name, config=stored_config(name))
        vocabs = self._vocabs_in(Path(tokenizer_name or name))
        sizes = model.config.source_vocab_size, model.config.vocab_size
        for side, vocab, size in zip(("source", "target"), vocabs, sizes, strict=True):
            if len(vocab) != size:
                raise InputError(
                    f"the {side} vocabulary has {len(vocab)} entries, but {name} needs {size}"
                )
        return Loaded(model, vocabs, [])

    def train_data(self, tokenizer: Vocabularies) -> dict[str, Dataset]:
        folders = find_sides(self.options, "train")
        shards = [part for sides in folders for part in sides.parts()]
        if len(shards) > len(folders) > 1:
            raise InputError("with shards in a:b, give train1 and its like folders of their own")
        names = [f"{number}-{sides.source.parent.name}" for number, sides in enumerate(shards, 1)]
        corpora = (read_pairs(x, tokenizer, self.max_length, is_training=True) for x in shards)
        return dict(zip(names if len(names) > 1 else ["train"], corpora, strict=True))

    def dev_sets(self, tokenizer: Vocabularies) -> dict[str, DevSet]:
        (sides,) = find_sides(self.options, self.options.split)
        self.files_found += sides.files
        pairs = read_pairs(sides, tokenizer, self.max_length, is_training=False)
        return {"": DevSet(pairs, metrics=None, constant={})}

    def fit_length(self, model: Supernet, tokenizer: Vocabularies, is_chosen: bool) -> None:
        self.max_length = min(self.max_length, model.max_length)
        self._longest_source = cast(SupernetForTranslation, model).max_prompt_length

    def export_tokenizer(
        self, tokenizer: Vocabularies, model: Supernet, folder: Path
    ) -> list[Batch]:
        tokenizer.save_pretrained(folder)
        source, target = (vocab.standalone() for vocab in tokenizer)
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
        return batches_from_text(self, tokenizer, model, folder)

    def encode_texts(
        self, texts: Sequence[Sequence[str]], tokenizer: Vocabularies
    ) -> list[list[int]]:
        return tokenizer.source.encode([text for (text,) in texts])

    def encode_prompts(self, lines: Sequence[str], tokenizer: Vocabularies) -> list[list[int]]:
        encode = tokenizer.source.encode
        parts = [bounded(line, self._longest_source, lambda x: encode([x])[0]) for line in lines]
        return [ids if len(ids) > 1 else [] for ids in encode(parts)]

    def load_teacher(self, name: str, tokenizer: Vocabularies) -> Supernet:
        teacher, vocabs, _ = self.load_trained(name, None)
        for teachers, students in zip(vocabs, tokenizer, strict=True):
            if teachers.standalone().get_vocab() != students.standalone().get_vocab():
                raise InputError(f"the teacher {name} has another vocabulary than the model")
        return teacher

    def decode_result(self, ids: Sequence[int], tokenizer: Vocabularies) -> str:
        return str(tokenizer.target.decode(ids))

    def score_generated(
        self, tokenizer: Vocabularies, generate: Callable[[list[list[int]]], list[str]]
    ) -> Record:
        (sides,), vocab = find_sides(self.options, self.options.split), tokenizer.target
        pairs = read_pairs(sides, tokenizer, self.max_length, is_training=False)
        if sides.is_binarised:  # an unknown word must not match an unknown word
            texts = (vocab.decode(pairs[i]["labels"]) for i in range(len(pairs)))
            references = [text.replace("<unk>", "<<unk>>") for text in texts]
        else:
            references = list(map(vocab.readable, read_lines(sides.target)))[: len(pairs)]
        sources = (pairs[i]["input_ids"].tolist() for i in range(len(pairs)))
        translations = generate([ids if len(ids) > 1 else [] for ids in sources])
        return bleu_scores(translations, references, vocab.is_tokenised)

    def _vocabs_in(self, folder: Path) -> Vocabularies:
        """A model's vocabularies. A checkpoint of HAT's takes those of the binarised data."""
        if folder.is_dir() and (vocabs := Vocabularies.stored_in(folder)):
            return vocabs
        languages = self.options.source_lang, self.options.target_lang
        data = folder if folder.is_dir() else Path(*self.options.shards[:1])
        if all(languages) and (data / f"dict.{languages[0]}.txt").exists():
            return Vocabularies(*(Dictionary(data / f"dict.{name}.txt") for name in languages))
        if self.options.data_dir and (sides := find_sides(self.options, "*")[0]).dictionary_files:
            return sides.dictionaries()
        raise InputError(f"{folder} has no vocabulary; give its binarised folder as --data_dir")

    def _apply_options(self, config: Config, name: str) -> None:
        """Applies the flags to a model that exists, whose shape they must not contradict."""
        wanted = asdict(HatOptions.from_hat(vars(config) | self.architecture))
        for key in {spec.name for spec in fields(HatOptions)} & self.architecture.keys() - {"arch"}:
            if key not in REGULARISERS and wanted[key] != getattr(config, key):
                raise InputError(f"{key} is {wanted[key]}, but {name} has {getattr(config, key)}")
            setattr(config, key, wanted[key])
        if choices := {k: v for k, v in self.architecture.items() if k in hat_format.SPACE_KEYS}:
            config.ehat_space = parse_space(choices, "the settings").to_dict()
