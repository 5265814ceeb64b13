import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab import Host, Lab, why_unavailable


# First, so that `-m "not lab"` sees the marker.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "lab" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.lab)


@pytest.fixture(scope="session")
def lab():
    if reason := why_unavailable():
        if os.environ.get("CI", "").lower() == "true":
            pytest.fail(f"{reason}, and CI must run the lab's tests", pytrace=False)
        pytest.skip(reason)
    with Lab() as lab:
        yield lab


@pytest.fixture
def hosts(lab):
    """gpu1, gpu2 and gpu3, which are reset after the test."""
    hosts = lab.hosts[:3]
    yield list(hosts)
    with ThreadPoolExecutor() as pool:
        list(pool.map(Host.reset, hosts))
