"""System programs that some tests need."""

import os
import shutil

import pytest


def require(program):
    """The program's path. Without it the test is skipped, and in CI it fails."""
    path = shutil.which(program)
    if path is None:
        message = f"this test needs the system program `{program}`"
        if os.environ.get("CI"):
            pytest.fail(message)
        pytest.skip(message)
    return path
