import pytest


@pytest.fixture(params=["torch", "triton"], scope="session")
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param
