"""What Docker cannot do on a host is found while the old replica still serves."""

import json

import pytest

from infdeploy.planning.rendering.gateway import DEFAULT_IMAGE
from tests.harness.gateways import release, status
from tests.harness.replicas import engine_pids, service_of

HOOK = "/usr/local/bin/nvidia-container-runtime-hook"
OLD_DRIVER = "nvidia-container-cli: requirement error: unsatisfied condition: cuda>=13.2, please update your driver"


@pytest.mark.parametrize("kind", ["container", "compose"])
def test_a_container_that_cannot_have_its_gpus_stops_nothing(project, lab, hosts, kind):
    project.playbook(service_of(kind, lab, gpus=1))
    project.run("up")
    before = engine_pids(hosts[0])

    hosts[0].write(HOOK, f"#!/bin/sh\necho '{OLD_DRIVER}' >&2\nexit 1\n", 0o755)
    project.playbook(service_of(kind, lab, gpus=1, env={"NEW": "1"}))
    failed = project.report("up", status=1)
    [finding] = [one for one in failed.json["findings"] if one["severity"] == "error"]
    assert finding["code"] == "container-failed"
    assert "driver" in finding["message"] and "cuda>=13.2" in json.dumps(finding)
    assert engine_pids(hosts[0]) == before != []


def test_a_program_that_the_image_lacks_stops_the_run_unless_a_volume_may_have_it(project, lab, hosts):
    hosts[0].write("/opt/extra/serve", '#!/bin/sh\nexec vllm "$@"\n', 0o755)
    keys = {"template": {"engine": "vllm", "model": "/opt/models"}}
    project.write("roles/vllm/engine.yml", {"command": ["/extra/serve", "serve"]})
    project.playbook(service_of("container", lab, **keys))
    assert project.report("up", status=1).codes == ["no-program"]
    project.playbook(service_of("container", lab, **keys, volumes=["/opt/extra:/extra"]))
    assert project.report("up").warnings == ["flags-unchecked"]


def test_a_pull_that_fills_the_disk_is_not_followed_by_a_transfer(project, lab, hosts):
    full = "failed to register layer: write /lib/big.so: no space left on device"
    wrapper = f'#!/bin/sh\n[ "$1" != pull ] || {{ echo "{full}"; exit 1; }}\nexec /usr/bin/docker "$@"\n'
    hosts[0].write("/usr/local/bin/docker", wrapper, 0o755)
    hosts[0].run("sh", "-c", "/usr/bin/docker images --quiet | xargs --no-run-if-empty /usr/bin/docker rmi --force")
    project.playbook(service_of("container", lab))
    failed = project.report("up", "-v", status=1)
    assert failed.codes == ["disk-full"]
    assert full in failed.stdout and "sending" not in failed.stderr


def test_a_hosts_haproxy_that_is_too_old_gives_way_to_the_image(project, lab, hosts):
    host = hosts[0]
    host.write("/usr/sbin/haproxy", "#!/bin/sh\necho HAProxy version 2.4.24\n[ $1 = -v ]\n", 0o755)
    host.run("docker", "pull", lab.image("haproxy"))
    host.run("docker", "tag", lab.image("haproxy"), DEFAULT_IMAGE)
    try:
        project.playbook(release(1))
        project.run("up")
        assert status(lab, host, "/v1/models") == 200
    finally:
        host.run("docker", "rmi", "--force", DEFAULT_IMAGE)
