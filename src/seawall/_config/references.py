"""Python objects that a config file names as "module:attribute"."""

import importlib
import re
import sys
from pathlib import Path
from typing import Any

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_REFERENCE = re.compile(rf"{_DOTTED}:{_DOTTED}")


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text.strip()) is not None


def load_reference(text: str, folder: Path) -> Any:
    """Import what `text` names, from the Python path or else from `folder`.

    Raises:
        ValueError: It is no reference, or can't be imported.
    """
    if not is_reference(text):
        raise ValueError('expected a reference such as "my_package.module:name"')
    module, _, attributes = text.strip().partition(":")
    sys.path.append(str(folder))
    try:
        importlib.invalidate_caches()
        found = importlib.import_module(module)
        for attribute in attributes.split("."):
            found = getattr(found, attribute)
    except Exception as error:
        raise ValueError(f"can't import {text!r}: {type(error).__name__}: {error}") from error
    finally:
        # The last copy is ours; an earlier one was there before and keeps its rank.
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(str(folder))]
    return found
