import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.support.cuda", "tests.support.guard_bytes"]  # for their fixtures

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=25,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# Each run starts from an empty cache of its own, and leaves the user's alone.
_cache = tempfile.TemporaryDirectory(prefix="fad-tests-")
os.environ["FAD_CACHE_DIR"] = _cache.name


def pytest_runtest_setup(item):
    if item.get_closest_marker("exhaustive") and os.environ.get("FAD_EXHAUSTIVE") != "1":
        pytest.skip("set FAD_EXHAUSTIVE=1")


@pytest.fixture(params=["numpy", "cpu"])
def backend(request):
    return request.param
