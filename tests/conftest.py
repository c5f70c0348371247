import gc
import os

import pytest

import support
from ck_mlir.runtime import open_device
from real_hip import machine

CDNA = ("gfx908", "gfx90a", "gfx942", "gfx950")


def pytest_addoption(parser):
    parser.addoption("--device", help="run the numerical tests on this device (hip, cuda) in place of the emulator")
    parser.addoption("--draws", type=int, default=1, help="multiply the number of random cases")
    parser.addoption("--rocm", help="the folder of the real HIP for tests/real_hip, which then cannot be skipped")


def pytest_report_header(config):
    return None if machine.find_rocm(config.getoption("--rocm")) else machine.NOT_INSTALLED


def pytest_generate_tests(metafunc):
    given = metafunc.config.getoption("--device")
    if "each_chip" in metafunc.fixturenames:
        metafunc.parametrize("each_chip", [given] if given else [f"emulator:{chip}" for chip in CDNA])
    if marker := metafunc.definition.get_closest_marker("draws"):
        metafunc.parametrize("seed", range(marker.args[0] * metafunc.config.getoption("--draws")))


def pytest_configure(config):
    config.addinivalue_line("markers", "draws(n): run the test with n seeds")
    gc.disable()


def pytest_collection_finish():
    """With torch loaded, each full collection of garbage would take a second."""
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(request, tmp_path_factory):
    """Keeps the user's kernels and tuning results out of the tests, unless a folder is chosen. Workers share one."""
    own = tmp_path_factory.getbasetemp()
    os.environ.setdefault(
        "CK_MLIR_CACHE_DIR", str((own.parent if hasattr(request.config, "workerinput") else own) / "cache")
    )


@pytest.fixture
def device(request):
    return request.config.getoption("--device") or "emulator:gfx942"


@pytest.fixture
def some_chip(request, seed):
    """The chips in turn, for tests with many seeds."""
    return request.config.getoption("--device") or f"emulator:{CDNA[seed % len(CDNA)]}"


@pytest.fixture
def target(device):
    return open_device(device).target


@pytest.fixture(autouse=True)
def _same_random_data():
    support.reseed(0)


def pytest_collection_modifyitems(config, items):
    """With --device, keep the tests that run on it."""
    if given := config.getoption("--device"):
        kind, fixtures = given.partition(":")[0], {"device", "each_chip", "some_chip", "where", "gpu"}
        others = {"emulator", "cpu", "cuda", "hip"} - {kind}

        def runs_there(item):
            case = item.name.partition("[")[2]
            takes_it = fixtures & set(item.fixturenames) or "on_a_gpu" in item.name
            return kind in case or (takes_it and not any(x in case for x in others))

        config.hook.pytest_deselected(items=[item for item in items if not runs_there(item)])
        items[:] = filter(runs_there, items)
