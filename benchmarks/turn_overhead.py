"""The time that infdeploy adds to one replica's turn. Needs the lab: run it as `make bench-turn`.

A turn lasts from leaving the gateway to being back in it, and is timed on the operator's side, over SSH, with the
gateway on another host. The replicas are idle, so there is no drain. From it is taken the time of the same stop, start
and requests done by a bare script on the host, with no SSH, gateway, journal or checks of the GPUs and the port.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from tests.harness.lab import Lab
from tests.harness.project import Project, service

TIMED_UP = """
import json, time, infdeploy
seen = {}
def on_event(event):
    if event.subject == "infdeploy-chat-0":
        seen[event.phase] = time.monotonic()
assert infdeploy.up(infdeploy.Fleet("prod.yml"), on_event=on_event).ok
print(json.dumps(seen["ready"] - seen["leaving the gateway"]))
"""

# The probes of a turn with the default settings: one timed generation, three to warm up, and another timed one.
BARE_TURN = """
import json, subprocess, sys, time, urllib.request
base = f"http://{sys.argv[1]}:8000"
def generate(**fields):
    urllib.request.urlopen(base + "/v1/chat/completions", json.dumps({"messages": [], **fields}).encode(), 30).read()
began = time.monotonic()
generate(max_tokens=48, stream=True, ignore_eos=True)
subprocess.run(sys.argv[2:], check=True, capture_output=True)
while time.monotonic() - began < 60:
    try:
        urllib.request.urlopen(base + "/health", timeout=5).read()
        break
    except OSError:
        time.sleep(0.01)
for _ in range(3):
    generate(max_tokens=16)
generate(max_tokens=48, stream=True, ignore_eos=True)
print(time.monotonic() - began)
"""

STACK = "/var/lib/infdeploy/replicas/infdeploy-chat-0/compose.yaml"
RESTARTS = {
    # Without reset-failed, the unit's start limit would end the benchmark.
    "systemd": ["sh", "-ec", "systemctl reset-failed infdeploy-chat-0; systemctl restart infdeploy-chat-0"],
    "compose": ["docker", "compose", "--file", STACK, "up", "--detach", "--force-recreate"],
}


def measure(lab, runtime, turns):
    edge, host = lab.hosts
    keys = {"hosts": host.name, "gpus": 1, "runtime": runtime, "gateway": {"hosts": edge.name}}
    # These two cost what the engine takes over them, and the bare script has neither.
    keys |= {"rollout": {"compare": "none"}, "readiness": {"long_prompt": 0}}
    keys |= {"image": lab.image("standin")} if runtime == "compose" else {}
    whole, bare = [], []
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder), lab)
        project.inventory(lab.hosts)
        project.playbook(service(**keys))
        project.run("up")
        for turn in range(turns):
            project.playbook(service(env={"VERSION": str(turn)}, **keys))
            timed = project.execute([sys.executable, "-c", TIMED_UP])
            assert timed.status == 0, timed.output
            whole.append(json.loads(timed.stdout))
            bare.append(float(host.run("python3", "-c", BARE_TURN, host.address, *RESTARTS[runtime]).stdout))
        project.run("down", "--yes")
    added = [one - other for one, other in zip(whole, bare, strict=True)]
    return statistics.median(whole), statistics.median(bare), statistics.median(added), max(added)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=9)
    turns = parser.parse_args().turns
    print(f"seconds, over {turns} turns\n{'runtime':10}{'turn':>8}{'bare':>8}{'added':>8}{'at worst':>10}")
    with Lab(("edge", "gpu1")) as lab:
        for runtime in RESTARTS:
            print("{:10}{:8.2f}{:8.2f}{:8.2f}{:10.2f}".format(runtime, *measure(lab, runtime, turns)), flush=True)
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
