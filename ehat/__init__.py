"""Train, time and export transformer supernets. `__init__.pyi` lists the public names."""

import lazy_loader

__version__ = "0.1.0"

# Each name is imported on first use, so that `ehat --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
