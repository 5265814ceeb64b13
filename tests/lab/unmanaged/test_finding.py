import json

from tests.harness.project import CHECKOUT, custom, service
from tests.harness.unmanaged import VLLM, await_server, install_vllm, start_over_ssh, unit

PACKAGE = CHECKOUT / "src/infdeploy"
LIST = "import json; from hostside.unmanaged import find; print(json.dumps(find.servers(None)))"


def test_each_server_that_is_not_ours_is_listed_once(project, lab, hosts):
    host, image = hosts[0], lab.image("standin")
    install_vllm(host)
    for source in (PACKAGE / "hostside").rglob("*.py"):
        host.write(f"/tmp/infdeploy-code/{source.relative_to(PACKAGE)}", source.read_text())
    project.inventory([host], infdeploy_root="/var/lib/infdeploy")
    ours = custom(f"{VLLM} serve")
    project.playbook(
        service("a", template=ours, port=8100, runtime="supervisor"),
        service("b", template=ours, port=8200),
        service("c", template=custom("vllm serve"), port=8300, runtime="compose", image=image),
    )
    project.run("up")
    start_over_ssh(lab, host, f"nohup {VLLM} serve m --port=8001")
    host.run("docker", "run", "-d", "--name=boxed", "-p", "8002:8000", image, "vllm", "serve", "m", "--host=0.0.0.0")
    wrapped = f"ExecStart=/bin/sh -c '{VLLM} serve m --port 8003; true'"
    held = f"ExecStart=docker run --rm --name held --network host {image} sglang serve m --port 8004"
    with unit(host, "wrapped", wrapped), unit(host, "holder", f"{held}\nExecStop=docker stop held"):
        for port in range(8001, 8005):
            await_server(host, port)
        found = json.loads(host.run("env", "-C", "/tmp/infdeploy-code", "python3", "-c", LIST).stdout)
    keys = ("port", "engine", "kind", "name")
    assert sorted((*map(one.get, keys), one["unit"] and one["unit"]["name"]) for one in found) == [
        (8001, "vllm", "process", "vllm", None),
        (8002, "vllm", "container", "boxed", None),
        (8003, "vllm", "unit", "wrapped.service", "wrapped.service"),
        (8004, "sglang", "container", "held", "holder.service"),
    ]
