"""Programs that tests take from the system."""

import shutil

import pytest


def needs(program):
    """Skips the test on a machine without the program. In CI a skip is a failure."""
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")
