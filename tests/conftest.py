import gc
import os
import socket
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"

# Importing torch and its like makes millions of objects, and collecting less often saves a third.
gc.set_threshold(100_000)

# Otherwise Hugging Face's `load_dataset` reports each use to a server, even for local files.
os.environ["HF_DATASETS_OFFLINE"] = "1"


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real files beside the checkout. CI must have it."""
    data = SHARED / "data"
    if not data.is_dir():
        if os.environ.get("CI"):
            pytest.fail(f"{data} is missing, and CI must run the tests on real files")
        pytest.skip(f"needs the real files in {data}")
    return data


@pytest.fixture(autouse=True)
def only_this_machine():
    """Refuse to look up any other host, and fail the test even if a library hides the error."""
    look_up, refused = socket.getaddrinfo, []
    ours = {None, "", "localhost", "127.0.0.1", "::1", "0.0.0.0", socket.gethostname()}

    def checked(host, *args, **kwargs):
        if (host.decode() if isinstance(host, bytes) else host) not in ours:
            refused.append(host)
            raise socket.gaierror(socket.EAI_NONAME, f"tests may not reach {host}")
        return look_up(host, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", checked)
        yield
    assert not refused, f"The test tried to reach {refused}."


@pytest.fixture(autouse=True)
def no_note_of_compiling(monkeypatch):
    """Otherwise a test's notes would depend on what numba's cache holds."""
    monkeypatch.setattr("shardify._native.kernels._has_announced", True)


def pytest_make_parametrize_id(val, argname):
    """Archives hold the time, and parallel workers must all give a test the same name."""
    return argname if isinstance(val, bytes) else None


def pytest_collection_finish():
    """Keep the imported modules out of later garbage collections, which they would slow down."""
    gc.freeze()
