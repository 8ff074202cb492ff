from .architecture import Architecture
from .grouped import GroupedSpace
from .search_space import SearchSpace
from .space import Space
from .subnet import Subnet
from .subnet_files import load_subnet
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
