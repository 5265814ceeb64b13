"""What every runtime has to do, shown with the stand-in engine."""

import json
import zipfile

import pytest

from tests.harness.lab.commands import wait_until
from tests.harness.project import STANDIN, custom, read_until, service
from tests.harness.replicas import KINDS, ask, engine_pids, server, service_of

every_kind = pytest.mark.parametrize("kind", KINDS)


@every_kind
def test_a_replica_from_creation_to_removal(project, lab, hosts, kind):
    host = hosts[0]
    project.write("playbooks/prompt.txt", "Be brief.")
    keys = {"files": ["prompt.txt"], "gpus": 2}
    project.playbook(service_of(kind, lab, args={"max-len": 8192}, **keys))
    assert project.report("plan", "--exit-code", status=3).column("action") == ["create"]
    assert not host.testinfra.file("/var/lib/infdeploy").exists

    project.run("up")
    first = server(host)
    assert first["argv"][1:] == ["--model", "standin", "--max-len", "8192"]
    assert sum("Say hello." in str(request["body"]) for request in first["requests"]) == 3
    assert host.testinfra.file(f"{first['cwd']}/prompt.txt").content_string == "Be brief."
    assert (
        first["environ"]["NVIDIA_VISIBLE_DEVICES" if kind in ("container", "compose") else "CUDA_VISIBLE_DEVICES"]
        == "0,1"
    )

    pids = engine_pids(host)
    listing = ["find", "/etc/systemd/system", "/var/lib", "/home", "-path", "*infdeploy*", "-type", "f"]
    listing += ["!", "-name", "lock", "!", "-name", "*.log", "-printf", r"%p %T@\n"]
    files = host.run(*listing).stdout
    assert project.report("up").column("action") == ["none"]
    assert (engine_pids(host), host.run(*listing).stdout) == (pids, files)

    project.playbook(service_of(kind, lab, args={"max-len": 16384}, **keys))
    planned = project.run("plan", "--diff").stdout
    assert "max-len 8192 → 16384" in planned
    assert any(line.strip().startswith("+") and "16384" in line for line in planned.splitlines())
    assert project.report("up").column("action") == ["update"]
    assert server(host)["argv"][-1] == "16384"

    pids = engine_pids(host)
    project.run("restart")
    assert engine_pids(host) not in ([], pids)
    assert "gpu1 chat-0 | INFO Application startup complete." in project.run("logs").stdout
    assert '"GET /' in project.run("logs", "-n", "1").stdout

    project.run("down", status=2)
    project.run("down", "--yes")
    assert engine_pids(host) == []
    assert host.run("find", "/etc/systemd/system", "-name", "infdeploy-*").stdout == ""
    assert host.run("docker", "ps", "--all", "--quiet").stdout == ""
    assert host.run("pgrep", "-f", "supervisord", check=False).stdout == ""


@every_kind
def test_a_bad_release_fails_at_once_and_the_old_one_returns(project, lab, hosts, kind):
    host = hosts[0]
    project.playbook(service_of(kind, lab, env={"STANDIN_FAULT": "crash"}))
    failed = project.report("up", status=1)
    assert (failed.codes, failed.column("result")) == (["exited"], ["failed"])
    log = "\n".join(failed.json["findings"][-1]["log"])
    assert "CUDA out of memory" in log and "Engine core initialization failed" in log
    assert len(log.splitlines()) < 25
    assert not host.testinfra.file("/etc/systemd/system/infdeploy-chat-0.service").exists
    assert host.run("docker", "ps", "--all", "--quiet").stdout == ""
    assert host.run("pgrep", "-f", "supervisord|standin-engine", check=False).stdout == ""
    assert "Engine core initialization failed" in project.run("logs").stdout

    project.playbook(service_of(kind, lab))
    project.run("up")
    project.playbook(service_of(kind, lab, env={"STANDIN_FAULT": "exit0"}))
    failed = project.report("up", status=1)
    assert (failed.codes, failed.column("result")) == (["exited"], ["rolled_back"])
    assert "STANDIN_FAULT" not in server(host)["environ"]

    project.playbook(service_of(kind, lab))
    assert project.report("plan").column("action") == ["none"]


def test_servers_return_after_exiting_0_and_after_a_reboot(project, lab, hosts):
    host, ports = hosts[0], range(8000, 8004)
    project.inventory(hosts[:1], infdeploy_root="/var/lib/infdeploy")
    project.playbook(*(service_of(kind, lab, kind, port=port) for kind, port in zip(KINDS, ports, strict=True)))
    boot_command = project.report("up").json["boot_commands"]["gpu1"]

    def all_answer():
        return all(ask(host, "/health", port=port) is not None for port in ports)

    before = set(engine_pids(host))
    for port in ports:
        ask(host, "/debug/exit", {}, port)
    wait_until(lambda: before.isdisjoint(engine_pids(host)) and all_answer(), "every server to be started again")

    for cut in (host.reboot, host.power_cut):
        cut()
        host.run("sh", "-c", boot_command)
        wait_until(all_answer, "every server to return", timeout=90)
        assert project.report("up").column("action") == ["none"] * 4


def test_a_service_moves_between_runtimes(project, lab, hosts):
    project.inventory(hosts[:1], infdeploy_root="/srv/in a 100% odd place", ansible_become=True)
    try:
        for kind in ["systemd", "compose", "supervisor", "container", "systemd"]:
            project.playbook(service_of(kind, lab, secrets={"TOKEN": {"env": "SHELL"}}))
            project.run("up", env={"SHELL": "/bin/sh"})
            assert len(engine_pids(hosts[0])) == 1
            assert server(hosts[0])["environ"]["TOKEN"] == "/bin/sh"
            has_unit = hosts[0].testinfra.file("/etc/systemd/system/infdeploy-chat-0.service").exists
            assert has_unit == (kind in ("systemd", "container"))
    finally:
        project.run("down", "--yes")
        hosts[0].run("rm", "-rf", "/srv/in a 100% odd place")


def test_the_stack_is_set_up_for_an_engine(project, lab, hosts):
    host = hosts[0]
    host.write("/srv/data/note", "mounted")
    template = {"engine": "vllm", "model": "/opt/models", "vllm": {"tensor_parallel_size": 3}}
    keys = {"template": template, "volumes": ["/srv/data:/data:ro"], "user": "deploy", "bind": host.address}
    project.playbook(service_of("compose", lab, **keys))

    report = project.report("up")

    assert "open-listener" in report.warnings
    assert report.column("endpoint") == [f"http://{host.address}:8000"]
    assert "Paris" in project.execute(["sh", "-c", report.column("curl")[0]]).stdout
    container = host.testinfra.docker("infdeploy-chat-0").inspect()
    settings = container["HostConfig"]
    assert settings["DeviceRequests"][0]["DeviceIDs"] == ["0", "1", "2"]
    assert (settings["IpcMode"], settings["RestartPolicy"]["Name"]) == ("host", "unless-stopped")
    assert settings["LogConfig"]["Config"]["max-size"] == "50m"
    assert container["Config"]["User"].split(":")[0] == str(host.testinfra.user("deploy").uid)
    inside = ["docker", "exec", "infdeploy-chat-0"]
    assert host.run(*inside, "cat", "/data/note").stdout == "mounted"
    host.run(*inside, *container["Config"]["Healthcheck"]["Test"][1:])
    assert host.run(
        *inside, *container["Config"]["Healthcheck"]["Test"][1:-1], "http://127.0.0.1:8000/no", check=False
    ).returncode
    host.run(*inside, "sh", "-c", 'echo compiled > "$HOME/kernel"')
    project.run("restart")
    assert host.run(*inside, "sh", "-c", 'cat "$HOME/kernel"').stdout == "compiled\n"


def test_a_private_image_is_pulled_and_its_password_is_not_kept(project, lab, hosts):
    login = {"username": lab.registry_username, "password": {"env": "REGISTRY_PASSWORD"}}
    project.playbook(service_of("compose", lab, image=lab.private_image("standin"), registry_auth=login))
    refused = project.run("up", status=1, env={"REGISTRY_PASSWORD": "not-the-password"})
    assert "registry_auth" in refused.stderr and "not-the-password" not in refused.output

    project.run("up", env={"REGISTRY_PASSWORD": lab.registry_password})
    assert server(hosts[0])
    places = ["/var/lib/infdeploy", "/root", "/home", "/tmp", "/etc/docker"]
    assert hosts[0].run("grep", "-rlE", f"{lab.registry_password}|auths", *places, check=False).stdout == ""


def test_install_builds_an_environment_before_anything_stops(project, hosts):
    host, wheel = hosts[0], project.folder / "engine-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("engine.py", STANDIN.read_text())
        archive.writestr("engine-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: engine\nVersion: 1\n")
        archive.writestr("engine-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("engine-1.dist-info/entry_points.txt", "[console_scripts]\nserve-it = engine:main\n")
        archive.writestr("engine-1.dist-info/RECORD", "")
    host.write(f"/srv/wheels/{wheel.name}", "")
    host.run(
        "python3",
        "-c",
        f"open('/srv/wheels/{wheel.name}', 'wb').write(bytes.fromhex(input()))",
        input=wheel.read_bytes().hex(),
    )

    def installing(requirement):
        install = {"pip": [requirement], "find_links": ["/srv/wheels"], "optional_index_urls": ["http://127.0.0.1:9/"]}
        return service(template=custom("serve-it"), install=install, env={"PIP_NO_INDEX": "1"})

    project.playbook(installing("engine==1"))
    project.run("up")
    running = server(host)
    folder = running["argv"][0].removesuffix("/serve-it")
    assert folder.startswith("/var/lib/infdeploy/environments/")
    assert running["environ"]["PATH"].startswith(f"{folder}:")

    project.playbook(installing("engine==2"))
    failed = project.report("up", status=1)
    assert (failed.codes, failed.column("result")) == (["install-failed"], ["skipped"])
    assert "engine==2" in json.dumps(failed.json["findings"])
    assert server(host)["pid"] == running["pid"]


@pytest.mark.parametrize("kind", ["systemd", "compose", "supervisor"])
def test_logs_are_followed_across_hosts_and_restarts(project, lab, hosts, kind):
    project.inventory(hosts[:2])
    project.playbook(service_of(kind, lab))
    project.run("up")
    with project.start("logs", "-f") as following:
        try:
            for host in hosts[:2]:
                ask(host, f"/seen-on-{host.name}")
                read_until(following.stdout, f"/seen-on-{host.name}")
            project.run("restart", "--limit", "gpu1")
            ask(hosts[0], "/after-the-restart")
            read_until(following.stdout, "/after-the-restart")
        finally:
            following.kill()
    followers = ["pgrep", "-f", "^(journalctl|docker logs|tail -n)"]
    wait_until(lambda: not hosts[0].run(*followers, check=False).stdout, "the follower on the host to end")


def test_a_hand_edit_is_kept_and_replaced(project, hosts):
    host, unit = hosts[0], "/etc/systemd/system/infdeploy-chat-0.service"
    project.playbook(service())
    project.run("up")
    host.run("sh", "-c", f"echo '# mine' >> {unit}")

    report = project.report("up")

    assert report.column("action") == ["update"]
    assert not host.testinfra.file(unit).contains("mine")
    backup = next(finding["fix"] for finding in report.json["findings"] if finding["code"] == "hand-edit").split()[-1]
    assert host.testinfra.file(backup).contains("mine")

    host.run("systemctl", "disable", "--now", "infdeploy-chat-0")
    project.run("up")
    assert host.testinfra.service("infdeploy-chat-0").is_enabled and server(host)
