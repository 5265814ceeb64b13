import contextlib
import gc
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.lab import Host, Lab, why_unavailable
from tests.harness.project import CHECKOUT, Project


# First, so that `-m "not lab"` sees the marker.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "lab" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.lab)


def pytest_collection_finish():
    # All that was imported stays alive, and each search for cycles would walk it again.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    """Fails a test that needs more than its folder promises."""
    folder = item.path.relative_to(CHECKOUT / "tests").parts[0]
    if "lab" in item.fixturenames and folder in ("unit", "local"):
        pytest.fail("this test needs the lab, so it belongs in tests/lab", pytrace=False)
    if "local" in item.fixturenames and folder == "unit":
        pytest.fail("this test deploys to this machine, so it belongs in tests/local", pytrace=False)


@pytest.fixture(autouse=True, scope="session")
def _without_the_developer_s_ansible(tmp_path_factory):
    """Keeps ~/.ansible.cfg and Ansible's variables out of the tests. A test of `ansible.cfg` unsets ANSIBLE_CONFIG."""
    empty = tmp_path_factory.mktemp("ansible") / "ansible.cfg"
    empty.touch()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("ANSIBLE_")]:
            patch.delenv(name)
        patch.setenv("ANSIBLE_CONFIG", str(empty))
        yield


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


@pytest.fixture
def project(tmp_path, lab, hosts):
    """A project for the lab, with one host in its inventory."""
    project = Project(tmp_path, lab)
    project.inventory(hosts[:1])
    return project


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """A project that is never deployed. It is the current folder, for the Python API."""
    monkeypatch.chdir(tmp_path)
    project = Project(tmp_path)
    project.inventory({"gpu1": None})
    return project


@pytest.fixture
def local(offline):
    """A project that deploys to this machine under supervisor. Whatever it started is stopped afterwards."""
    root = offline.folder / "state"
    offline.inventory(
        {"localhost": None}, ansible_connection="local", infdeploy_runtime="supervisor", infdeploy_root=str(root)
    )
    yield offline
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        os.kill(int((root / "supervisor/supervisord.pid").read_text()), signal.SIGTERM)
