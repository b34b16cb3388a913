import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real files beside the checkout. CI must have it."""
    data = SHARED / "data"
    if not data.is_dir():
        if os.environ.get("CI"):
            pytest.fail(f"{data} is missing, and CI must run the tests on real files")
        pytest.skip(f"needs the real files in {data}")
    return data


def pytest_make_parametrize_id(val, argname):
    """Archives hold the time, and parallel workers must all give a test the same name."""
    return argname if isinstance(val, bytes) else None
