import pytest

from tests.harness.replicas import KINDS, ask, engine_pids, server, service_of

SECRETS = {"TOKEN": 'hf_first"token\\value', "KEY": "key-first-0123456789"}
MARKERS = ("first", "second")


def assert_hidden(text):
    assert not any(f"{prefix}{marker}" in text for prefix in ("hf_", "key-") for marker in MARKERS), text


@pytest.mark.parametrize("kind", KINDS)
def test_secrets_reach_the_server_and_nothing_else(project, lab, hosts, kind):
    host = hosts[0]

    def deploy(fault):
        keys = {"secrets": {"HF_TOKEN": {"env": "TOKEN"}}, "api_key": {"env": "KEY"}, "env": {"STANDIN_FAULT": fault}}
        project.playbook(service_of(kind, lab, **keys))

    deploy("leak")
    report = project.report("up", "-v", env=SECRETS)
    assert_hidden(report.output)
    assert server(host)["environ"]["HF_TOKEN"] == SECRETS["TOKEN"]
    assert ask(host, "/v1/models") is None
    assert "Paris" in project.execute(["sh", "-c", report.column("curl")[0]], SECRETS).stdout

    assert_hidden(host.run("ps", "-eww", "-o", "args").stdout)
    search = [
        "grep",
        "-rsE",
        "hf_first|key-first",
        "/etc",
        "/var/lib",
        "/var/log",
        "/home",
        "/tmp",
        "/run",
        "--devices=skip",
    ]
    assert host.run(*search, "-l", check=False).stdout
    assert host.run("runuser", "-u", "plain", "--", *search, check=False).stdout == ""
    assert_hidden(host.run("runuser", "-u", "plain", "--", "systemctl", "show", "infdeploy-chat-0").stdout)

    # These work without the secrets.
    logs = project.run("logs", "-n", "500").stdout
    assert "[secret]" in logs
    assert_hidden(logs)
    assert project.report("plan").column("action") == ["none"]
    assert project.report("up", status=2).codes == ["secret-unavailable"] * 2

    rotated, pids = {**SECRETS, "KEY": "key-second-0123456789"}, engine_pids(host)
    assert_hidden(project.run("plan", "-v", env=rotated).output)
    again = project.report("up", env=rotated)
    assert (again.column("action"), again.column("release")) == (["update"], report.column("release"))
    assert engine_pids(host) != pids
    assert ask(host, "/v1/models", key=SECRETS["KEY"]) is None
    assert_hidden(project.run("logs", "-n", "500").stdout)

    deploy("leak,crash")
    failed = project.run("up", status=1, env={"TOKEN": "hf_second", "KEY": rotated["KEY"]})
    assert_hidden(failed.output)
    # The old release is back, with the new secret.
    restored = server(host)["environ"]
    assert (restored["STANDIN_FAULT"], restored["HF_TOKEN"]) == ("leak", "hf_second")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("kind", ["systemd", "compose"])
def test_each_engine_gets_its_key_by_a_private_route(project, lab, hosts, kind, engine):
    project.write("secrets/chat.key", SECRETS["KEY"] + "\r\n")
    program = {"executable": "standin-engine"} if kind == "systemd" else {}
    template = {"engine": engine, "model": "/opt/models"}
    project.playbook(service_of(kind, lab, template=template, api_key={"file": "../secrets/chat.key"}, **program))

    report = project.report("up")

    assert ask(hosts[0], "/v1/models") is None
    assert "Paris" in project.execute(["sh", "-c", report.column("curl")[0]]).stdout
    assert_hidden(hosts[0].run("ps", "-eww", "-o", "args").stdout)
