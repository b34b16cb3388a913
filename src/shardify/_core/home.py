"""A leading `~` in a user's path."""

import os
from pathlib import Path


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Expand `~` and `~user`. As in a shell, and unlike in `Path`, any other `~name` is a name."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
