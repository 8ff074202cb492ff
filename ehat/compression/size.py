"""The bytes that serving a model takes: those of its weights' file and of its tokenizer."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from ..models.checkpoints.tokenizer_files import save_tokenizer
from ..models.single_stack import SingleStackSupernet
from ..spaces import Subnet
from ..storage.model_files import TOKENIZER_FILES
from ..types import Tokenizer
from .shapes import SublayerCosts

# What a file holds beside the weights: names, and in ONNX the graph, scales and biases too.
_BYTES_PER_LAYER = {"torch": 2500, "onnx": 60_000}
_QUANTISED_BYTES_PER_CHANNEL = 9  # its scale, its zero point and its bias


@dataclass
class SizeModel:
    """Estimates a subnet's bytes, and errs on the large side."""

    model: SingleStackSupernet
    runtime: str
    bytes_per_weight: int
    vocab_size: int
    tokenizer_bytes: int

    def __call__(self, subnet: Subnet) -> int:
        table = self.model.get_input_embeddings().get_parameter("weight")
        weights = self.model.count_parameters(subnet)
        if not self.model.reads_images:
            weights -= (len(table) - self.vocab_size) * table.size(1)
        elif self.bytes_per_weight == 1:  # the patches' projection and the positions stay in fp32
            tables = weights - self.model.count_parameters(subnet, embeddings=False)
            weights += 3 * (table.numel() + tables)
        if self.model.is_language_model and self.runtime == "onnx":
            weights += table.numel()  # ONNX stores a tied table twice
        total = weights * self.bytes_per_weight + self.tokenizer_bytes
        if self.bytes_per_weight == 1:
            widths = subnet.sublayer_widths().values()
            channels = sum(3 * (width + subnet.hidden_size) for width in widths)
            total += _QUANTISED_BYTES_PER_CHANNEL * channels
        return total + _BYTES_PER_LAYER[self.runtime] * (subnet.num_layers + 1)

    def costs(self) -> SublayerCosts:
        """What a head and a neuron cost, as shares of the layers' weights."""
        full, weights = self.model.full_subnet, self.model.blocks()[0].weights()
        attention, ffn = (sum(x.numel() for x in sublayer.matrices) for sublayer in weights)
        whole = (attention + ffn) * full.num_layers
        head, neuron = attention / full.num_heads[0] / whole, ffn / full.ffn_sizes[0] / whole
        return SublayerCosts(fixed=0, attention=0, ffn=0, head=head, neuron=neuron)


def tokenizer_bytes(tokenizer: Tokenizer) -> int:
    with TemporaryDirectory() as folder:
        save_tokenizer(tokenizer, Path(folder))
        return sum(file.stat().st_size for file in Path(folder).glob("*") if file.is_file())


def served_bytes(folder: Path, file: str) -> int:
    """The size of `file` and the tokenizer, with any weights beside it or in its modules."""
    files = [folder / name for name in (file, f"{file}.data", *TOKENIZER_FILES)]
    files += folder.glob(f"*/{file}")
    return sum(path.stat().st_size for path in files if path.exists())
