"""Each kind of drift is planted on gpu2, under every runtime that has it, while gpu1 stays as deployed."""

import io
import json
import zipfile

from tests.harness.lab.commands import wait_until
from tests.harness.project import STANDIN, custom, service
from tests.harness.replicas import KINDS, server, service_of

ROOT = "/var/lib/infdeploy"
UNITS = ("systemd", "container")
PORTS = {kind: 8000 + 10 * number for number, kind in enumerate(KINDS)}
SUPERVISORCTL = (
    f"PYTHONPATH={ROOT}/supervisor/lib python3 -m supervisor.supervisorctl -c {ROOT}/supervisor/supervisord.conf"
)


def folder(kind):
    return f"{ROOT}/replicas/infdeploy-{kind}-0"


def main_file(kind):
    own = {"compose": "compose.yaml", "supervisor": "run.sh"}.get(kind)
    return f"{folder(kind)}/{own}" if own else f"/etc/systemd/system/infdeploy-{kind}-0.service"


def restart(kind):
    return {
        "compose": f"docker compose -f {main_file(kind)} up -d --force-recreate",
        "supervisor": f"kill $({SUPERVISORCTL} pid infdeploy-supervisor-0)",
    }.get(kind, f"systemctl daemon-reload; systemctl restart infdeploy-{kind}-0")


class Fleet:
    def __init__(self, project, lab, hosts, kinds=KINDS, **keys):
        self.project, self.lab, self.host, self.kinds, self.keys = project, lab, hosts[1], kinds, keys
        project.env["TOKEN"] = "first-s3cret"
        project.inventory(hosts[:2], infdeploy_root=ROOT)
        self.write()
        project.run("up")
        self.expect({})

    def write(self, **changes):
        keys = {
            "template": custom("standin-engine --level one"),
            "env": {"MODE": "plain", "STANDIN_FAULT_FILE": "/tmp/faults"},
            "secrets": {"HF_TOKEN": {"env": "TOKEN"}},
            "readiness": {"warmup_requests": 1},
            **self.keys,
            **changes,
        }
        self.project.playbook(*(service_of(kind, self.lab, kind, port=PORTS[kind], **keys) for kind in self.kinds))

    def plant(self, script, kinds=None):
        self.host.run("sh", "-ec", "\n".join(script(kind) for kind in kinds or self.kinds))

    def await_servers(self, check):
        wait_until(
            lambda: all((one := server(self.host, PORTS[kind])) and check(one) for kind in self.kinds), "servers"
        )

    def expect(self, wanted, hosts=("gpu2",), options=()):
        """`wanted` maps each kind of drift to the services that have it."""
        report = self.project.report("drift", *options, status=3 if wanted else 0)
        found = {(row["host"], row["kind"], row["service"]) for row in report.json["drift"]}
        assert found == {(host, kind, one) for host in hosts for kind in wanted for one in wanted[kind]}, report.stdout
        assert "s3cret" not in report.output
        assert all(row["expected"] != row["actual"] and row["fix"] for row in report.json["drift"])
        return report.json["drift"]

    def repair(self, wanted, *options):
        """The next `expect` shows that nothing is left."""
        rows = self.expect(wanted)
        replicas = self.project.report("up", *options).json["replicas"]
        assert {one["host"] for one in replicas if one["action"] != "none"} == {"gpu2"}
        return rows


def test_files_and_runtime_states(project, lab, hosts):
    fleet = Fleet(project, lab, hosts)
    fleet.plant(lambda kind: f"sed -i s/plain/fancy/ {main_file(kind)}; echo '# OLD_KEY=s3cret' >> {main_file(kind)}")
    fleet.plant(lambda kind: f"sed -i s/first/other/ {folder(kind)}/secrets.env")
    before = fleet.host.run("find", ROOT, "-not", "-path", "*/logs/*", "-printf", "%p %T@\n").stdout
    with lab.popen(
        ["ssh", "-F", lab.ssh_config, "root@gpu2", f"flock {ROOT}/lock sh -c 'echo held; cat'"], stdin=-1
    ) as lock:
        lock.stdout.readline()
        assert "edited" in project.run("drift", "--html", "drift.html", status=3).stdout
        lock.stdin.close()
    assert fleet.host.run("find", ROOT, "-not", "-path", "*/logs/*", "-printf", "%p %T@\n").stdout == before
    assert "fancy" in (project.folder / "drift.html").read_text()
    rows = fleet.repair({"edited": KINDS})
    assert sum("fancy" in row["diff"] for row in rows) == sum("HF_TOKEN=[secret]" in row["diff"] for row in rows) == 4
    assert len(fleet.host.run("grep", "-rl", "fancy", f"{ROOT}/backups").stdout.split()) == 4

    fleet.plant(lambda kind: f"chmod 644 {folder(kind)}/secrets.env; rm {main_file(kind)}")
    fleet.repair({"permissions": KINDS, "deleted": KINDS})

    stops = {"compose": "docker stop infdeploy-compose-0", "supervisor": f"{SUPERVISORCTL} stop infdeploy-supervisor-0"}
    fleet.plant(lambda kind: stops.get(kind, f"systemctl stop infdeploy-{kind}-0"))
    fleet.repair({"stopped": KINDS})

    disabling = {"compose": "docker update --restart=no infdeploy-compose-0"}
    fleet.plant(lambda kind: disabling.get(kind, f"systemctl disable infdeploy-{kind}-0"), [*UNITS, "compose"])
    fleet.repair({"disabled": [*UNITS, "compose"]})

    fleet.plant(lambda kind: f"rm {main_file(kind)}; systemctl mask --now infdeploy-{kind}-0", UNITS)
    fleet.repair({"masked": UNITS})

    journal = """python3 -c 'import json, sys; s = json.load(open(sys.argv[1])); s["pending"] = s["current"]
json.dump(s, open(sys.argv[1], "w"))' """
    fleet.plant(lambda kind: f"{journal} {folder(kind)}/state.json")
    fleet.repair({"unfinished": KINDS})

    fleet.host.reboot()
    fleet.host.run(f"{ROOT}/supervisor/start")
    fleet.await_servers(bool)
    fleet.expect({})


def test_what_really_runs(project, lab, hosts):
    fleet = Fleet(project, lab, hosts)
    edit = "cp -p {0} /tmp/infdeploy-{1}; sed -i -E 's/plain/fancy/; s/\\bone\\b/two/' {0}; {2}"
    fleet.plant(lambda kind: edit.format(main_file(kind), kind, restart(kind)))
    fleet.await_servers(lambda one: "two" in one["argv"])
    # The files are put back, and look right.
    fleet.plant(lambda kind: f"cp -p /tmp/infdeploy-{kind} {main_file(kind)}")
    rows = fleet.repair({"arguments": KINDS, "environment": KINDS})
    assert {(row["expected"], row["actual"]) for row in rows if row["kind"] == "environment"} == {
        ("MODE=plain", "MODE=fancy")
    }

    # The release's tag is moved to another image, and the containers are made again.
    tag = fleet.host.run("docker", "inspect", "--format={{.Config.Image}}", "infdeploy-compose-0").stdout.strip()
    fleet.host.run("docker", "build", "--tag=other:1", "-", input=f"FROM {tag}\nLABEL other=1\n")
    swap = "cp -p {0} /tmp/kept; sed -i 's#{1}#other:1#' {0}; {2}; cp -p /tmp/kept {0}"
    fleet.plant(lambda kind: swap.format(main_file(kind), tag, restart(kind)), ["container", "compose"])
    fleet.await_servers(bool)
    fleet.repair({"image": ["container", "compose"]})

    fleet.host.write("/tmp/faults", "swapped")
    fleet.plant(lambda kind: f"docker cp /tmp/faults infdeploy-{kind}-0:/tmp/faults", ["container", "compose"])
    assert {one["serves_model"] for one in project.report("health", "-l", "gpu2", status=1).json["replicas"]} == {False}
    fleet.repair({"model": KINDS})
    fleet.expect({})


def test_overrides_are_left_until_force(project, lab, hosts):
    kinds = [*UNITS, "compose"]
    fleet = Fleet(project, lab, hosts, kinds)
    for kind in UNITS:
        fleet.host.write(f"{main_file(kind)}.d/override.conf", "[Service]\nEnvironment=EXTRA_TOKEN=s3cret\n")
    fleet.host.write(f"{folder('compose')}/compose.override.yaml", "services: {server: {cpus: 1}}\n")
    fleet.expect({"override": kinds})
    fleet.plant(restart, ["systemd"])
    fleet.await_servers(bool)
    rows = fleet.expect({"override": kinds, "environment": ["systemd"]})
    assert all("--force" in row["fix"] for row in rows)
    gentle = project.report("up")
    assert (set(gentle.column("action")), gentle.warnings) == ({"none"}, ["drop-in"] * 3)
    project.run("up", "--force")
    fleet.expect({})
    assert "EXTRA_TOKEN" not in server(fleet.host)["environ"]
    assert len(fleet.host.run("find", f"{ROOT}/backups", "-name", "*override*").stdout.split()) == 3

    # A server that cannot start without its drop-in gets it back.
    fleet.host.write("/tmp/faults", "crash")
    fleet.host.write(f"{main_file('systemd')}.d/fix.conf", "[Service]\nExecStartPre=+rm -f /tmp/faults\n")
    assert "rolled_back" in project.report("up", "--force", status=1).column("result")
    assert server(fleet.host)
    fleet.expect({"override": ["systemd"]})

    # So does one that cannot start without an edit.
    fleet.host.write("/tmp/faults", "crash")
    fleet.host.run("rm", f"{main_file('systemd')}.d/fix.conf")
    fleet.host.run("sed", "-i", "s#^Restart=always#&\\nExecStartPre=+rm -f /tmp/faults#", main_file("systemd"))
    assert "rolled_back" in project.report("up", status=1).column("result")
    assert server(fleet.host)
    fleet.expect({"edited": ["systemd"]})


def test_the_files_against_the_fleet(project, lab, hosts):
    fleet = Fleet(project, lab, hosts)
    fleet.write(env={"MODE": "new"})
    project.env["TOKEN"] = "second-s3cret"
    project.run("up", "--limit", "gpu1")
    [row, *_] = fleet.repair({"outdated": KINDS, "secret": KINDS})
    assert "MODE plain → new" in row["subject"]

    project.env["TOKEN"] = None
    fleet.expect({})
    project.env["TOKEN"] = "second-s3cret"
    fleet.write(env={"MODE": "new"}, hosts="gpu1")
    assert "--prune" in fleet.repair({"surplus": KINDS}, "--prune")[0]["fix"]
    fleet.write(env={"MODE": "new"})
    fleet.repair({"missing": KINDS})

    project.playbook(service("other", hosts="gpu1", port=9000))
    project.run("up", "--prune", "--limit", "gpu1")
    fleet.repair({"orphan": KINDS}, "--prune")
    fleet.expect({})

    fleet.host.write("/usr/local/bin/vllm", STANDIN.read_text(), 0o755)
    fleet.host.run("systemd-run", "--unit=by-hand", "--collect", "/usr/local/bin/vllm", "serve", "m", "--port", "8500")
    try:
        [row] = fleet.expect({"unmanaged": [None]})
        assert row["actual"] == "vllm on port 8500, as the unit by-hand.service"
    finally:
        fleet.host.run("systemctl", "stop", "by-hand")


def test_gpus_and_drivers(project, lab, hosts):
    fleet = Fleet(project, lab, hosts, gpus=1)
    project.inventory(hosts[:2], infdeploy_root=ROOT, infdeploy_gpus={"type": "h100", "count": 8})
    fleet.host.set_gpus(driver_version="595.80")
    fleet.expect({"driver": KINDS})
    assert set(project.report("up").column("action")) == {"none"}
    miner = [{"gpu": index, "pid": 4242, "process_name": "miner", "used_memory": 9} for index in (0, 1, 2, 3, 6)]
    fleet.host.set_gpus(driver_version="595.80", gpus=7, compute_apps=miner)
    fleet.expect({"gpus": [None], "foreign-process": KINDS})

    # In a rented container a replica's own processes are listed under other numbers.
    fleet.host.set_gpus(driver_version="595.80", engines=100000)
    project.run("restart", "--limit", "gpu2", "--service", "systemd,supervisor")
    fleet.expect({})


def wheel(name, version, **files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        info = {"METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n", "RECORD": ""}
        info["WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        for path, text in {**files, **{f"{name}-{version}.dist-info/{key}": info[key] for key in info}}.items():
            archive.writestr(path, text)
    return f"/tmp/infdeploy-wheels/{name}-{version}-py3-none-any.whl", content.getvalue().hex()


def test_changed_packages_are_put_back(project, lab, hosts):
    def publish(host, *wheels):
        script = "import json, sys\nfor path, data in json.load(sys.stdin): open(path, 'wb').write(bytes.fromhex(data))"
        host.run("mkdir", "-p", "/tmp/infdeploy-wheels")
        host.run("python3", "-c", script, input=json.dumps(wheels))

    for host in hosts[:2]:
        publish(host, wheel("engine", 1, **{"engine.py": STANDIN.read_text()}), wheel("helper", 1))
    install = {"pip": ["engine", "helper"], "find_links": ["/tmp/infdeploy-wheels"]}
    kinds = ["systemd", "supervisor"]
    fleet = Fleet(
        project, lab, hosts, kinds, install=install, template=custom("python -m engine"), env={"PIP_NO_INDEX": "1"}
    )
    publish(fleet.host, wheel("helper", 2), wheel("extra", 1))
    pip = f"{ROOT}/environments/*/bin/pip install --no-index --find-links /tmp/infdeploy-wheels"
    fleet.host.run("sh", "-c", f"{pip} helper==2 extra")
    rows = fleet.repair({"package": kinds})
    assert {(row["expected"], row["actual"]) for row in rows} == {("1", "2"), ("not installed", "1")}
    fleet.expect({})


def test_gateways(project, lab, hosts):
    kinds = ["systemd", "compose", "supervisor"]
    gateways = {kind: {"hosts": "gpu2", "port": PORTS[kind] + 100, "runtime": kind} for kind in kinds}
    gateways["compose"]["image"] = lab.image("haproxy")
    fleet = Fleet(project, lab, hosts, ["systemd"])
    fleet.kinds = kinds
    project.playbook(*(service(one, port=PORTS[one], gateway=gateways[one], api_key={"env": "TOKEN"}) for one in kinds))
    project.run("up")
    fleet.expect({})

    def tell(command):
        script = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1]);"
        script += "s.send(sys.argv[2].encode() + b'\\n'); s.shutdown(1); s.recv(99)"
        for kind in kinds:
            fleet.host.run(
                "python3", "-c", script, f"{ROOT}/replicas/infdeploy-{kind}-gateway/haproxy/master.sock", command
            )

    def repair(wanted):
        fleet.expect(wanted)
        assert set(project.report("up").column("action")) == {"none"}

    tell("@1 set server replicas0/gpu1-0 state drain")
    health = project.report("health", status=1)
    assert (health.column("routed"), set(health.codes)) == ([False, True] * 3, {"not-routed"})
    assert [one["state"] for one in health.json["gateways"]] == ["healthy"] * 3
    repair({"drained": kinds})
    tell("@1 set server replicas0/gpu1-0 addr 127.0.0.1 port 1")
    repair({"members": kinds})
    fleet.plant(lambda kind: f"sed -i s/leastconn/first/ {ROOT}/replicas/infdeploy-{kind}-gateway/haproxy/haproxy.cfg")
    repair({"edited": kinds})
    stoppers = {"systemd": "systemctl", "compose": "docker", "supervisor": SUPERVISORCTL}
    fleet.plant(lambda kind: f"{stoppers[kind]} stop infdeploy-{kind}-gateway")
    assert [one["state"] for one in project.report("health", status=1).json["gateways"]] == ["down"] * 3
    repair({"stopped": kinds})
    fleet.host.write("/etc/systemd/system/infdeploy-systemd-gateway.service.d/a.conf", "[Service]\nNice=1\n")
    fleet.expect({"override": ["systemd"]})
    project.run("up", "--force")
    fleet.expect({})
    project.run("health")
