"""Which genes in one cell type change with the cell types around it, and whether that differs between patients."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spide_scverse import datasets, get, pl, tl
    from spide_scverse._report.page import report

__all__ = ["datasets", "get", "pl", "report", "tl"]
__version__ = version("spide_scverse")


def __getattr__(name: str) -> Any:
    """Torch and matplotlib take seconds to load, so each part is imported when it is first used."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "report":
        return import_module(f"{__name__}._report.page").report
    return import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
