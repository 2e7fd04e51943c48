import pytest

from tests.reference import BACKENDS


@pytest.fixture(params=BACKENDS, scope="session")
def backend(request):
    return request.param
