import pytest

from tests.conftest import DEVICES
from tests.serving.conftest import cuda, no_collector  # noqa: F401


@pytest.fixture(params=[*DEVICES, "cpu"])
def any_provider(request):
    return request.param
