import pytest
from rank import Rank


@pytest.fixture
def source():
    rank = Rank(seed=1)
    with rank.engine:
        yield rank


@pytest.fixture
def target():
    rank = Rank()
    with rank.engine:
        yield rank
