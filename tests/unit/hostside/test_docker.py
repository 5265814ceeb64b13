"""Docker's answers that the lab's Docker 20.10 cannot give, worded as in the sources of moby and its relatives."""

import pytest

from infdeploy.hostside.containers import docker, variants
from infdeploy.hostside.gateway import facts
from infdeploy.hostside.shared.wire import HostError
from infdeploy.hostside.staging import container_trial, flag_check
from infdeploy.hostside.system import machine

CLASSIC = {"DockerRootDir": "/data/docker", "DriverStatus": [["Backing Filesystem", "extfs"]]}
CONTAINERD = {**CLASSIC, "DriverStatus": [["driver-type", "io.containerd.snapshotter.v1"]]}
DAEMON = "docker: Error response from daemon: "


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Puts a script on an otherwise empty PATH."""

    def add(name, text=""):
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    monkeypatch.setattr(variants, "_SNAP_PROGRAM", f"{tmp_path}/snap-docker")
    monkeypatch.setattr(variants, "_ROOTLESS_SOCKETS", f"{tmp_path}/user-*.sock")
    return add


@pytest.mark.parametrize(
    ("engine", "config", "folder"),
    [
        (CLASSIC, 'root = "/big"', "/data/docker"),
        (CONTAINERD, None, "/var/lib/containerd"),
        (CONTAINERD, '#root = "/big"\n[plugins.x]\n  root = "/other"', "/var/lib/containerd"),
        (CONTAINERD, "version = 3\nroot = '/big'\n[grpc]", "/big"),
        ({**CONTAINERD, "Containerd": {"Address": "/run/docker/containerd/containerd.sock"}}, None, "/data/docker"),
    ],
)
def test_the_disk_that_is_measured_is_the_one_that_layers_go_to(tmp_path, monkeypatch, engine, config, folder):
    monkeypatch.setattr(docker, "_CONTAINERD_CONFIG", str(tmp_path / "config.toml"))
    if config:
        (tmp_path / "config.toml").write_text(config)
    assert docker.image_folder(engine) == folder


@pytest.mark.parametrize(
    ("inspected", "is_pulled"),
    [
        ({"RepoDigests": []}, False),
        ({"RepoDigests": ["a@sha256:1"]}, True),
        ({"RepoDigests": ["a@sha256:1"], "Identity": {}}, False),
        ({"RepoDigests": ["a@sha256:1"], "Identity": {"Build": [{"Ref": "r"}]}}, False),
        ({"RepoDigests": ["a@sha256:1"], "Identity": {"Pull": [{"Repository": "docker.io/library/a"}]}}, True),
    ],
)
def test_an_image_that_was_built_or_loaded_is_not_taken_for_the_registrys(programs, monkeypatch, inspected, is_pulled):
    programs("docker")
    monkeypatch.setattr(docker, "_get", lambda path: CONTAINERD if path == "/info" else {"Id": "i", **inspected})
    assert docker.observe(["a:1"])["images"]["a:1"]["is_pulled"] is is_pulled


@pytest.mark.parametrize(
    ("said", "code"),
    [
        ("failed to register layer: write /usr/lib/libtorch.so: no space left on device", "disk-full"),
        ("write /var/lib/docker/tmp/GetImageBlob1: disk quota exceeded", "disk-full"),
        ("failed to extract layer sha256:1: operation not permitted", "docker-failed"),
        ('Get "https://registry.example/v2/": dial tcp: i/o timeout', "pull-failed"),
    ],
)
def test_a_failed_pull_keeps_dockers_words_and_its_kind(said, code):
    failure = docker.pull_failure("a:1", ["1: Pulling from a", said])
    assert (failure.code, failure.log[-1]) == (code, said)


@pytest.mark.parametrize(
    ("files", "variant"),
    [
        ({"docker": ""}, None),
        ({"docker": 'exec /usr/bin/podman "$@"'}, "podman"),
        ({"docker": "", "user-1000.sock": ""}, "rootless"),
        ({"snap-docker": ""}, "snap"),
    ],
)
def test_what_stands_in_for_an_engine_that_does_not_answer_is_named(programs, files, variant):
    for name, text in files.items():
        programs(name, text)
    seen = docker.observe([])
    assert seen["state"] == "unusable" and seen["reason"] and seen["variant"] == variant


@pytest.mark.parametrize(
    ("engine", "variant"),
    [
        ({"SecurityOptions": ["name=seccomp,profile=builtin"]}, None),
        ({"SecurityOptions": ["name=rootless"]}, "rootless"),
        ({"DockerRootDir": "/var/snap/docker/common/var-lib-docker"}, "snap"),
    ],
)
def test_an_unusual_engine_that_answers_is_named(programs, engine, variant):
    programs("docker")
    assert variants.answering({**CLASSIC, **engine}) == variant


@pytest.mark.parametrize(("mode", "enforces"), [("1", True), ("0", False), (None, False)])
def test_selinux_is_seen(tmp_path, monkeypatch, mode, enforces):
    monkeypatch.setattr(machine, "_SELINUX_MODE", str(tmp_path / "enforce"))
    if mode:
        (tmp_path / "enforce").write_text(mode)
    assert machine.observe(str(tmp_path))["enforces_selinux"] is enforces


@pytest.mark.parametrize(
    ("said", "old"),
    [
        ("HA-Proxy version 2.0.33-0ubuntu0.1 2023/12/04", "2.0"),
        ("HAProxy version 2.4.24-0ubuntu0.22.04.1 2023/10/31", "2.4"),
        ("HAProxy version 2.6.12-1+deb12u1 2023/12/16", None),
        ("HAProxy version 3.2.0 2025/05/28", None),
    ],
)
def test_an_haproxy_that_is_too_old_is_seen(programs, said, old):
    programs("haproxy", f"echo {said}")
    assert facts._old_haproxy() == old


@pytest.mark.parametrize(
    ("status", "said", "may_be_absent", "code"),
    [
        (125, DAEMON + "unresolvable CDI devices nvidia.com/gpu=0", True, "container-failed"),
        (127, DAEMON + 'error mounting "/usr/lib/libcuda.so.550": no such file or directory', True, "container-failed"),
        (127, DAEMON + 'exec: "/serve": stat /serve: no such file or directory', True, None),
        (127, DAEMON + 'exec: "/serve": stat /serve: no such file or directory', False, "no-program"),
        (126, DAEMON + 'exec: "/serve": permission denied', False, "no-program"),
        (127, "/serve: line 3: helper: command not found", False, None),
    ],
)
def test_only_dockers_own_failure_to_start_is_fatal(status, said, may_be_absent, code):
    try:
        container_trial.judge("acme/engine:1", "/serve", status, [said], may_be_absent)
    except HostError as error:
        assert (error.code, error.log) == (code, [said])
    else:
        assert code is None


def test_a_parser_has_to_refuse_the_unknown_flag_and_no_other():
    def judge(said):
        return flag_check.judge("sglang", 2, f"usage: sglang serve [-h]\nsglang serve: error: {said}\n", [["--port"]])

    assert judge("unrecognized arguments: --only-checking") is None
    with pytest.raises(HostError, match=r"unrecognized arguments: --gone 1$"):
        judge("unrecognized arguments: --gone 1 --only-checking")
    with pytest.raises(HostError, match="invalid choice"):
        judge("argument --dtype: invalid choice: 'x'")
