"""What a user can choose, checked once. Each default stands in this package and nowhere else."""

from distq.settings.checks import flag, parse_size
from distq.settings.generate import GenerateSettings
from distq.settings.quantize import BITS, GROUP_SIZES, PRESETS, Precision, QuantizeSettings, Recipe
from distq.settings.verify import VerifySettings

DEFAULT_TIMEOUT, LEAST_TIMEOUT = 120, 5  # seconds
RDMA_VARIABLE = "DISTQ_RDMA_DEVICES"  # from the launcher to the ranks

__all__ = [
    "BITS",
    "DEFAULT_TIMEOUT",
    "GROUP_SIZES",
    "LEAST_TIMEOUT",
    "PRESETS",
    "RDMA_VARIABLE",
    "GenerateSettings",
    "Precision",
    "QuantizeSettings",
    "Recipe",
    "VerifySettings",
    "flag",
    "parse_size",
]
