import pytest


@pytest.fixture(params=["cpu", "gpu"])
def cpu_or_gpu(request, device):
    return "cpu" if request.param == "cpu" else device
