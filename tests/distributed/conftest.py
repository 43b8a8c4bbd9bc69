import pytest

from tests.support.ranks import Ranks


@pytest.fixture(scope="package")
def two():
    """Two ranks, which all of these tests share, since each takes seconds to start."""
    with Ranks(2) as ranks:
        yield ranks
