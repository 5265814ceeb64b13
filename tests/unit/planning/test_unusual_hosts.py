import pytest

from infdeploy.planning.facts.host import Docker, Machine
from tests.harness.paper_fleet import PaperFleet
from tests.harness.project import service


@pytest.mark.parametrize(("variant", "name"), [("podman", "Podman"), ("rootless", "rootless"), ("snap", "snap")])
def test_an_unusual_docker_is_named_and_refused_only_if_it_does_not_answer(offline, variant, name):
    fleet, chat = PaperFleet(offline), service(image="acme/engine:1")
    fleet.facts["gpu1"]["docker"] = Docker(variant=variant)
    fleet.plan(chat)
    assert (fleet.errors, fleet.warnings) == ([], ["docker-variant"])

    fleet.facts["gpu1"]["docker"] = Docker("Docker does not answer", variant)
    fleet.plan(chat)
    [error] = fleet.errors
    assert error.code == "no-docker" and name in error.message and "start" not in error.fix


@pytest.mark.parametrize(
    ("keys", "warnings"),
    [
        ({"install": {"pip": ["acme"]}}, ["selinux"]),
        ({"executable": "/home/me/venv/bin/serve"}, ["selinux"]),
        ({"executable": "/usr/local/bin/serve"}, []),
        ({"image": "acme/engine:1"}, []),
        ({"install": {"pip": ["acme"]}, "runtime": "supervisor"}, []),
    ],
)
def test_selinux_is_named_where_systemd_would_run_what_is_not_labelled_a_program(offline, keys, warnings):
    fleet = PaperFleet(offline)
    fleet.facts["gpu1"]["machine"] = Machine(enforces_selinux=True)
    fleet.plan(service(**keys))
    assert (fleet.errors, fleet.warnings) == ([], warnings)
