import pytest

from tests.reference import BACKENDS


@pytest.fixture(params=BACKENDS, scope="session")
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param
