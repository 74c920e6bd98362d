import pytest

from ep_cuda.executor.compile import count_ranges


@pytest.fixture
def two_ranges(monkeypatch):
    """Divides a few hundred rows at 256, as happens to many thousands."""
    monkeypatch.setattr(count_ranges, "_LARGEST_WHOLE_BOUND", 0)
