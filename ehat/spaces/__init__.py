from .search_space import SearchSpace
from .subnet import Subnet, load_subnet

__all__ = ["SearchSpace", "Subnet", "load_subnet"]
