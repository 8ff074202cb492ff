from .architecture import Architecture
from .catalogue import load_subnet
from .grouped import GroupedSpace
from .search_space import SearchSpace
from .space import Space
from .subnet import Subnet
from .translation import TranslationSpace, TranslationSubnet

__all__ = [
    "Architecture",
    "GroupedSpace",
    "SearchSpace",
    "Space",
    "Subnet",
    "TranslationSpace",
    "TranslationSubnet",
    "load_subnet",
]
