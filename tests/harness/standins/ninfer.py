#!/usr/bin/env python3
"""A stand-in for NInfer's distributed mode: the coordinator, or with no arguments a worker.

As NInfer does, the coordinator starts each rank's worker, a remote one through `ssh`, and sends it its settings on
standard input. It serves, as the stand-in engine, once all have connected to its control port. A worker fails to start
if its artifact holds "corrupt", and leaves what it was told in /tmp/infdeploy-worker-RANK.json.
"""

import json
import os
import runpy
import shlex
import socket
import subprocess
import sys
import time
import tomllib
from pathlib import Path

engine = runpy.run_path("/usr/local/bin/standin-engine")


def work():
    told = json.loads(sys.stdin.readline())
    if "corrupt" in Path(told["artifact"]).read_text():
        sys.exit("ninfer-worker: error: the artifact is corrupt")
    Path(f"/tmp/infdeploy-worker-{told['rank']}.json").write_text(json.dumps(told))
    with socket.create_connection(tuple(told["control"])) as control:
        control.recv(1)


def coordinate(ranks):
    settings = tomllib.loads(Path(engine["option"]("--config")).read_text())["distributed"]
    control, nodes = (settings["control_host"], settings["control_port"]), {n["id"]: n for n in settings["nodes"]}
    ranks.listener = socket.create_server(control)
    ranks.listener.settimeout(0.1)
    workers = []
    for rank in settings["ranks"]:
        node = nodes[rank["node"]]
        login = ["ssh", "-T", "-o", "BatchMode=yes", "--", node.get("ssh"), shlex.quote(node["worker"])]
        workers.append(subprocess.Popen(login if "ssh" in node else [node["worker"]], stdin=subprocess.PIPE, text=True))
        print(json.dumps({**node, **rank, "control": control}), file=workers[-1].stdin, flush=True)
    deadline = time.monotonic() + 60
    while len(ranks.others) < len(workers):
        if any(worker.poll() is not None for worker in workers) or time.monotonic() > deadline:
            print("error: a worker did not join", flush=True)
            os._exit(1)
        try:
            ranks.others[len(ranks.others)] = ranks.listener.accept()[0]
        except TimeoutError:
            continue


if __name__ == "__main__":
    engine["Ranks"].meet = coordinate
    engine["main"]() if sys.argv[1:] else work()
