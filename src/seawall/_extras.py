"""Turns a missing optional package into a message that names the extra to install."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of an optional feature."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this part of Seawall needs the '{extra}' extra ({error.name} is missing): "
            f'in a Seawall checkout, run pip install ".[{extra}]"',
            name=error.name,
        ) from error
