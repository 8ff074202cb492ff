"""A vector for each text, as a sentence-transformers model gives it."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, initialization
from transformers.utils import ModelOutput

import ehat_kernels as ek

from ...errors import InputError
from ...spaces import Architecture, Subnet
from ...storage.files import PathLike
from ...storage.model_files import EMBEDDER_KEY, SETFIT_FILES
from ...types import Batch, Config, Example, RecordLike, Tokenizer
from ..agreement import NeighbourAgreement
from ..checkpoints.hub import stored_files, stored_tensors
from ..inputs import Inputs, as_inputs, sequences_in_use
from ..labels import as_values, at_least_fp32, check_range, lengths_of, numbers, padded
from ..layers.captured import CapturedOutputs
from ..layers.packing import Read, Rows, to_device
from ..layers.sizes import SizeLike, Sizes
from ..sbert import module_files
from ..sbert.library_inputs import prepared
from ..sbert.losses import in_batch_loss, ranking_loss
from ..sbert.module_files import EmbedderConfig, read_embedder, read_steps
from ..sbert.pooling import ACTIVATIONS, HfEmbedder, pool_packed, token_weights
from ..supernet import loss_of
from .base import Headless


@dataclass
class EmbeddingOutput(ModelOutput):
    loss: Tensor | None = None
    embeddings: Tensor | None = None
    pair_embeddings: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None


class Projection(nn.Module):
    """A linear map that starts as the identity times `diagonal`."""

    def __init__(self, in_features: int, out_features: int, diagonal: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(out_features, in_features))
        self.bias, self.diagonal = nn.Parameter(torch.empty(out_features)), diagonal

    def initialise(self) -> None:
        initialization.copy_(self.weight, self.diagonal * torch.eye(*self.weight.shape))
        initialization.zeros_(self.bias)


class SupernetForEmbedding(Headless):
    """An embedder. Every subnet's vectors have the source's size, and lie in its space.

    The fixed `projection` takes each hidden channel to its place in that space. The `correction`
    learns to make up for the channels that a narrow subnet lacks, and counts by their share.
    """

    is_embedder, agreement = True, NeighbourAgreement()
    loader_name, extra_onnx_outputs = "SentenceTransformer", ("last_hidden_state",)
    hidden_distillation_weight = 0.1
    _keys_to_ignore_on_load_missing = [r"^(projection|correction|dense)\."]  # noqa: RUF012

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        embedder, hidden = EmbedderConfig(**getattr(config, EMBEDDER_KEY, {})), config.hidden_size
        embedder.pooled_size = embedder.pooled_size or hidden
        setattr(config, EMBEDDER_KEY, asdict(embedder))
        self.projection = Projection(hidden, embedder.pooled_size, diagonal=1.0)
        self.correction = Projection(hidden, embedder.pooled_size, diagonal=0.0)
        self.dense, size = nn.ModuleDict(), len(embedder.pooling) * embedder.pooled_size
        for number, step in enumerate(embedder.steps):
            if step is not None:
                if step["in_features"] != size:
                    raise InputError(f"a Dense module takes {step['in_features']}, but gets {size}")
                self.dense[str(number)] = nn.Linear(size, step["out_features"], bias=step["bias"])
                size = step["out_features"]
        self.embedding_size = min(size, embedder.truncate_dim or size)
        self.post_init()

    @property
    def embedder(self) -> EmbedderConfig:
        return EmbedderConfig(**getattr(self.config, EMBEDDER_KEY))

    @classmethod
    def complete_config(cls, config: PreTrainedConfig, name: PathLike, hub: RecordLike) -> None:
        if not hasattr(config, EMBEDDER_KEY) or not _is_supernet(name, hub):
            embedder, (kind, *_) = read_embedder(name, hub), config.architectures or [""]
            if kind.endswith("ForCausalLM") and not module_files.module_list(name, hub):
                embedder.pooling = ["lasttoken"]  # as the library does
            setattr(config, EMBEDDER_KEY, asdict(embedder))

    def _read_defaults(self, name: PathLike, hub: RecordLike) -> None:
        self.source_files = {**self.source_files, **stored_files(name, SETFIT_FILES, hub)}
        if self.dense and not _is_supernet(name, hub):
            stored = filter(None, read_steps(name, hub))
            for module, step in zip(self.dense.values(), stored, strict=True):
                for parameter, values in zip(module.parameters(), step[:2], strict=False):
                    parameter.detach().copy_(cast(Tensor, values))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        pair_input_ids: Tensor | None = None,
        pair_attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        subnet: Subnet | Sizes | None = None,
        num_examples: SizeLike | None = None,
        captured: CapturedOutputs | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> EmbeddingOutput | tuple[Tensor, ...]:
        """Pairs have a loss. With `labels`, their similarities must rank as those do. Without, each
        text must pick its own partner among the batch's. Single texts learn only from a teacher."""
        sizes = self.sizes_for(subnet)
        inputs = as_inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        count, embedder = len(inputs.ids), self.embedder
        if pair_input_ids is not None:
            inputs = _interleaved(inputs, as_inputs(pair_input_ids, pair_attention_mask))
        elif labels is not None:
            raise InputError("an embedder's labels score pairs, so they need pair_input_ids")
        real = inputs.mask != 0
        read: Read = "all"
        if embedder.pooling in (["cls"], ["lasttoken"]):
            read = token_weights(embedder.pooling[0], real) > 0
        rows = self.backbone(inputs, sizes, read, captured, output_hidden_states)
        vectors = self._vectors(rows, real, sizes.hidden_size).unflatten(0, (count, -1))

        in_use, loss = sequences_in_use(vectors, num_examples), None
        if in_use is not None:
            vectors = vectors.where(in_use[:, None, None], 0)
        if captured is not None:  # as values, whose mean squared error is the squared distance
            used = None if in_use is None else in_use[:, None, None].expand_as(vectors).flatten()
            factor = vectors.size(2) ** 0.5 if None in embedder.steps else 1
            captured.outputs.append((vectors.flatten() * factor, used))
            loss = vectors.new_zeros(())
        if labels is not None:
            if labels.numel() != count:
                raise InputError(f"labels is {list(labels.shape)}, but the batch has {count} pairs")
            labels = to_device(labels.flatten(), vectors.device)
            loss = ranking_loss(vectors, labels, in_use, embedder)
        elif pair_input_ids is not None:
            texts = to_device(inputs.ids.where(real, -1).unflatten(0, (count, 2)), vectors.device)
            loss = in_batch_loss(vectors, texts, in_use, embedder)
        partners = None if pair_input_ids is None else vectors[:, 1]
        out = EmbeddingOutput(loss, vectors[:, 0], partners, rows.hidden_states)
        return self._returned(out, return_dict)

    def _vectors(self, rows: Rows, real: Tensor, width: SizeLike) -> Tensor:
        embedder, full_width = self.embedder, self.config.hidden_size
        pooled = torch.stack([pool_packed(rows, real, mode) for mode in embedder.pooling], 1)
        fixed, learned = self.projection, self.correction
        with torch.autocast(pooled.device.type, enabled=False):
            pooled = pooled.flatten(0, 1).to(fixed.weight.dtype)
            project = partial(ek.sliced_linear, pooled, in_features=width)
            x = project(fixed.weight.detach(), fixed.bias.detach())
            # At full width the correction still gets a gradient, of zero, as it does in a graph.
            if width != full_width or torch.is_grad_enabled():
                share = 1 - (width if isinstance(width, int) else width.value) / full_width
                x = x + share * project(learned.weight, learned.bias)
            x = x.reshape(len(real), -1)
            for number, step in enumerate(embedder.steps):
                if step is None:
                    x = F.normalize(x, dim=1)
                else:
                    x = ACTIVATIONS[step["activation"]](self.dense[str(number)](x))
        return at_least_fp32(x[:, : embedder.truncate_dim])

    def tokenised(
        self,
        texts: Sequence[str],
        tokenizer: Tokenizer,
        prompt_name: str | None = None,
        role: str | None = None,
    ) -> list[list[int]]:
        """Each text's ids, with the prompt and up to the limit. A `role` is query or document."""
        embedder = self.embedder
        if (name := prompt_name or embedder.default_prompt_name) and name not in embedder.prompts:
            raise InputError(f"the model has no prompt {name!r}; it has {list(embedder.prompts)}")
        prompt = embedder.prompts[name] if name else ""
        limit = min(embedder.max_seq_length or tokenizer.model_max_length, self.max_length)
        if embedder.input_settings:
            limits = {"max_seq_length": limit, "do_lower_case": embedder.do_lower_case}
            examples = prepared(
                texts,
                tokenizer,
                model_type=self.config.model_type,
                settings=embedder.input_settings | limits,
                prompt=prompt,
                role=role,
            )
            return [example["input_ids"] for example in examples]
        if not (prompted := [prompt + text for text in texts]):
            return []
        prompted = [text.lower() for text in prompted] if embedder.do_lower_case else prompted
        only_ids = {"return_attention_mask": False, "return_token_type_ids": False}
        return tokenizer(prompted, truncation=True, max_length=limit, **only_ids)["input_ids"]

    @torch.no_grad()
    def encode(
        self,
        texts: Sequence[str],
        tokenizer: Tokenizer,
        *,
        subnet: Subnet | None = None,
        prompt_name: str | None = None,
        batch_tokens: int = 4096,
    ) -> Tensor:
        """The texts' vectors, on the CPU and without dropout."""
        if isinstance(texts, str):
            raise InputError("encode takes a list of texts, not one")
        return self.encode_ids(self.tokenised(texts, tokenizer, prompt_name), subnet, batch_tokens)

    @torch.no_grad()
    def encode_ids(
        self, rows: Sequence[Sequence[int]], subnet: Subnet | None = None, batch_tokens: int = 4096
    ) -> Tensor:
        sizes = self.sizes_of(self.checked(subnet), with_dropout=False)
        parts, start, tokens = [], 0, 0
        for end, ids in enumerate(rows, 1):
            if (tokens := tokens + len(ids)) >= batch_tokens or end == len(rows):
                batch = self._padded([{"input_ids": ids} for ids in rows[start:end]], "input_ids")
                parts.append(self(*batch, subnet=sizes, return_dict=True).embeddings)
                start, tokens = end, 0
        return torch.cat(parts).cpu() if parts else torch.empty(0, self.embedding_size)

    def _padded(self, examples: Sequence[Example], key: str) -> tuple[Tensor, Tensor]:
        lengths = lengths_of(examples, key, self.max_length)
        ids = padded(examples, key, lengths, max(self.config.pad_token_id or 0, 0))
        check_range("token id", ids, self.config.vocab_size)
        return ids, (torch.arange(ids.size(1)) < torch.from_numpy(lengths)[:, None]).long()

    def collate_labels(self, examples: Sequence[Example], batch: Batch) -> Batch:
        keys, more = {key for example in examples for key in example}, dict[str, Tensor]()
        if "pair_input_ids" in keys:
            names = "pair_input_ids", "pair_attention_mask"
            more |= zip(names, self._padded(examples, names[0]), strict=True)
        if "labels" in keys:
            more["labels"] = as_values(numbers(examples, "labels"))
        return more

    def importance_loss(self, batch: Batch) -> Tensor:
        out = self(**batch, **self.scoring_options(batch))
        vectors = torch.cat([out[key] for key in out if key.endswith("embeddings")])
        return random_movement(vectors, seed=int(batch["input_ids"].sum()))

    def head_channels(self) -> list[tuple[Tensor, int]]:
        return [*super().head_channels(), (self.projection.weight, 1), (self.correction.weight, 1)]

    def extract(self, subnet: Architecture | None, shares_embedding: bool) -> Self:
        small = super().extract(subnet, shares_embedding)
        share = 1 - small.config.hidden_size / self.config.hidden_size
        pairs = zip(small.projection.parameters(), small.correction.parameters(), strict=True)
        for fixed, learned in pairs:
            fixed.detach().add_(learned.detach(), alpha=share)
            learned.detach().zero_()
        return small

    @property
    def output_names(self) -> list[str]:
        return ["sentence_embedding"]

    def save_description(self, folder: Path, dtype: torch.dtype) -> None:
        super().save_description(folder, dtype)
        module_files.add_modules(folder)

    def save_export(self, folder: Path, dtype: torch.dtype | None = None) -> None:
        """Saves the backbone under its plain names, and the head only in the modules' files."""
        delattr((spec := self.export_spec()).config, EMBEDDER_KEY)
        spec.save_with(self.backbone.state_dict(), folder, dtype)
        module_files.write_modules(folder, self.embedder, self.state_dict())

    def hf_model(self, export: Path | None = None) -> nn.Module:
        if export is None:
            backbone: nn.Module = self.export_spec().instantiate(
                self, only=self.backbone.state_dict()
            )
            embedder, steps = self.embedder, module_files.steps_of(self.embedder, self.state_dict())
        else:
            backbone = super().hf_model(export)
            embedder, steps = read_embedder(export, hub={}), read_steps(export, hub={})
        return HfEmbedder(backbone, embedder.pooling, steps, embedder.truncate_dim)

    def check_teacher(self, teacher: Self) -> None:
        if (size := teacher.embedding_size) != self.embedding_size:
            raise InputError(f"the teacher's vectors have {size} numbers, unlike the model's")
        super().check_teacher(teacher)

    def check_examples(self, examples: Sequence[Example], has_teacher: bool) -> None:
        """Refuses corpora of several kinds, since a batch mixes them."""
        kinds = {("pair_input_ids" in example, "labels" in example) for example in examples}
        if len(kinds) > 1:
            raise InputError(
                "an embedder's corpora must all be texts, all pairs, or all scored pairs"
            )
        if kinds == {(False, False)} and not has_teacher:
            raise InputError("an embedder learns single texts only from a teacher")

    def probe_loss(self, batch: Batch) -> Callable[[ModelOutput], Tensor]:
        return loss_of if "pair_input_ids" in batch else stand_in_loss

    def _head_costs(self, hidden: int, length: int) -> tuple[int, int]:
        """The costs in an export, where only a narrow subnet needs its projection."""
        size, modes = self.embedder.pooled_size, len(self.embedder.pooling)
        weights = sum(x.numel() for x in self.dense.parameters())
        weights += size * modes * (hidden * modes + 1) if hidden < size else 0
        return super()._head_costs(hidden, length)[0] + weights, weights


def _is_supernet(name: PathLike, hub: RecordLike) -> bool:
    """Whether it holds eHAT's head. sentence-transformers saves that only as modules."""
    return bool(stored_tensors(name, ["projection.bias"], hub))


def _interleaved(first: Inputs, second: Inputs) -> Inputs:
    """Both sides as one batch, in which each text is followed by its partner."""
    if first.embeds is not None or first.positions is not None:
        raise InputError("pairs take no inputs_embeds or position_ids")
    if len(first.ids) != len(second.ids):
        raise InputError(f"there are {len(first.ids)} texts, but {len(second.ids)} partners")
    length = max(first.ids.size(1), second.ids.size(1))

    def both(*sides: Tensor) -> Tensor:
        return torch.stack([F.pad(x, (0, length - x.size(1))) for x in sides], 1).flatten(0, 1)

    types = None if first.types is None else both(first.types, torch.zeros_like(second.ids))
    return Inputs(both(first.ids, second.ids), both(first.mask, second.mask), types)


def random_movement(vectors: Tensor, seed: int) -> Tensor:
    """How the vectors move in a random direction, which ranks units without labels."""
    direction = torch.randn(vectors.shape, generator=torch.Generator().manual_seed(seed))
    return (vectors * direction.to(vectors)).sum()


def stand_in_loss(out: ModelOutput) -> Tensor:
    """Some loss for single inputs, which have none without a teacher, to check gradients by."""
    vectors = out["embeddings"]
    return (vectors * torch.arange(vectors.size(1), device=vectors.device).cos()).square().sum()
