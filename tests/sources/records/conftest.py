import pytest

from shardify import convert


@pytest.fixture
def converted(tmp_path_factory):
    """A function that converts its inputs into a new folder, outside the test's `tmp_path`."""

    def converted(*inputs, **options):
        return convert(list(inputs), tmp_path_factory.mktemp("converted") / "out", **options)

    return converted
