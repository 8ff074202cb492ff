"""The largest sizes that a config, a space or a subnet may state: docs/reference/limits.md."""

MAX_LAYERS = 1024
MAX_WIDTH = 2**15  # as LayerNorm's kernels allow
MAX_FFN_SIZE = 2**17
MAX_POSITIONS = 2**17
MAX_RESOLUTION = 4096
MAX_IMAGE_PIXELS = 2**27  # of a file, which takes 3 bytes for each once it is decoded
MAX_ASPECT_RATIO = 1000
MAX_VOCAB_SIZE = 2**20
MAX_CLASSES = 10_000
MAX_PARAMETERS = 2**34
MAX_LISTED_SUBNETS = 10_000
MAX_SUBNETS = 1_000_000  # that a profile times, or a search scores
