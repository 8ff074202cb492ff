"""Reads a subnet from a file, or from the keys that a file holds."""

from dataclasses import MISSING, fields
from typing import TypeVar

from ..errors import SubnetError
from ..storage.files import PathLike, check_keys, read_settings
from ..types import Record
from . import hat_format
from .architecture import Architecture
from .subnet import Subnet
from .translation import TranslationSubnet

Built = TypeVar("Built")


def load_subnet(path: PathLike) -> Architecture:
    """Reads a JSON or YAML file with the arguments of `Subnet` or `TranslationSubnet`, or one of
    HAT's subtransformer files."""
    return parse_subnet(read_settings(path), str(path))


def parse_subnet(settings: Record, source: str) -> Architecture:
    check_keys(settings, source)
    if hat_format.has_keys(settings, hat_format.SUBNET_KEYS):
        settings = hat_format.subnet_arguments(settings, source)
    kind = TranslationSubnet if "encoder_width" in settings else Subnet
    return built_from(kind, settings, source)


def built_from(kind: type[Built], settings: Record, source: str) -> Built:
    """Builds a dataclass whose fields are the keys. An error names the `source`."""
    specs = fields(kind)  # type: ignore[arg-type]
    required = [spec.name for spec in specs if spec.default is MISSING]
    check_keys(settings, source, known=[spec.name for spec in specs], required=required)
    try:
        return kind(**settings)
    except SubnetError as error:
        raise SubnetError(f"{source}: {error}") from None
