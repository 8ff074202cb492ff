"""The bytes that serving a model takes: those of its weights' file and of its tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from ..models.checkpoints.tokenizer_files import save_tokenizer
from ..models.supernet import Supernet
from ..spaces import Architecture, TranslationSubnet
from ..storage.model_files import TOKENIZER_FILES
from ..types import Tokenizer
from .shaping.costs import SublayerCosts, kind_of

# What a file holds beside the weights: names, and in ONNX the graph, scales and biases too.
_BYTES_PER_LAYER = {"torch": 2500, "onnx": 60_000}
_QUANTISED_BYTES_PER_CHANNEL = 9  # its scale, its zero point and its bias


@dataclass
class SizeModel:
    """Estimates a subnet's bytes, and errs on the large side."""

    model: Supernet
    runtime: str
    bytes_per_weight: int
    vocab_size: int
    tokenizer_bytes: int

    def __call__(self, subnet: Architecture) -> int:
        table = self.model.get_input_embeddings().get_parameter("weight")
        weights = self.model.count_parameters(subnet)
        if not self.model.reads_images:
            weights -= (len(table) - self.vocab_size) * table.size(1)
        elif self.bytes_per_weight == 1:  # the patches' projection and the positions stay in fp32
            tables = weights - self.model.count_parameters(subnet, embeddings=False)
            weights += 3 * (table.numel() + tables)
        blocks = self.model.blocks(subnet)
        if self.model.is_language_model and self.runtime == "onnx":
            weights += table.numel()  # ONNX stores a tied table twice
            if isinstance(subnet, TranslationSubnet):  # and each of three files has its own copies
                encoder, layers = subnet.stack_units()
                decoder = self.model.count_parameters(subnet.only_layers([min(encoder)], [*layers]))
                weights += decoder + 2 * table.numel()
                blocks = [*blocks, *blocks[len(subnet.encoder_heads) :]]
        total = weights * self.bytes_per_weight + self.tokenizer_bytes
        if self.bytes_per_weight == 1:
            sizes, hidden = self._unit_sizes(), self.model.config.hidden_size
            widths = (count * sizes[kind_of(place)][1] for place, count in subnet.units().items())
            total += _QUANTISED_BYTES_PER_CHANNEL * sum(3 * (width + hidden) for width in widths)
        return total + _BYTES_PER_LAYER[self.runtime] * (len(blocks) + 1)

    def costs(self) -> SublayerCosts:
        """What a head and a neuron cost, as shares of the layers' weights."""
        weights = [weights for weights, _ in self._unit_sizes()]
        costs = SublayerCosts(fixed=0, running=[0] * len(weights), unit=weights)
        whole = costs.of(self.model.full_subnet)
        return costs._replace(unit=[count / whole for count in weights])

    def _unit_sizes(self) -> list[tuple[float, int]]:
        """The weights and the inner channels of one head or neuron, by the sublayer's kind."""
        layers = (stack.blocks[0] for stack in self.model.stacks)
        return [
            (
                sum(x.numel() for x in weights.matrices) / units,
                weights.matrices[-1].size(1) // units,
            )
            for layer in layers
            for weights, units in zip(layer.weights(), layer.units, strict=True)
        ]


def tokenizer_bytes(tokenizer: Tokenizer) -> int:
    with TemporaryDirectory() as folder:
        save_tokenizer(tokenizer, Path(folder))
        return sum(file.stat().st_size for file in Path(folder).glob("*") if file.is_file())


def served_bytes(folder: Path, names: Sequence[str]) -> int:
    """The size of those files and the tokenizer, with any weights beside them or in its modules."""
    files = [folder / name for name in (*names, *(f"{x}.data" for x in names), *TOKENIZER_FILES)]
    files += folder.glob(f"*/{names[0]}")
    return sum(path.stat().st_size for path in files if path.exists())
