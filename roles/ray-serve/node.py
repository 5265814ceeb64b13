"""
One node of a Ray cluster, shipped by infdeploy. Rank 0 is the head, and serves the application in scripts/.

`serve run` cannot do this job: it takes no address, and exits 0 when the application fails.
"""

import argparse
import contextlib
import getpass
import importlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback

SCRIPTS = os.path.join(os.path.dirname(os.path.abspath(__file__)), "scripts")
APPLICATION = "default"
# The other nodes may be booting, or loading an image. After this the runtime starts it again.
MEETING_SECONDS = 1800


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("application", help="MODULE:NAME")
    for name in ("--host", "--head", "--address"):
        parser.add_argument(name, required=True)
    for name in ("--port", "--nodes", "--rank", "--gpus"):
        parser.add_argument(name, required=True, type=int)
    given = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: leave(0))
    # Ray imports the application again in whichever process runs a part of it.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [SCRIPTS, os.environ.get("PYTHONPATH")]))
    sys.path.insert(0, SCRIPTS)
    host, _, port = given.head.rpartition(":")
    head = host.strip("[]"), int(port)
    if given.rank:
        wait_for(lambda: is_listening(head), f"the head at {given.head}")
    folder = private_folder(given.port)
    node = subprocess.Popen(start_command(given, head[1], folder))
    threading.Thread(target=leave_with, args=(node,), daemon=True).start()
    if not given.rank:
        serve_application(given, folder)
    threading.Event().wait()


def start_command(given, head_port, folder):
    # The default ports would clash with those of a second cluster on the host.
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"]
    command += [f"--node-ip-address={given.address}", f"--num-gpus={given.gpus}", f"--temp-dir={folder}"]
    command += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    if given.rank:
        return [*command, f"--address={given.head}"]
    own = [f"--port={head_port}", f"--ray-client-server-port={head_port + 1}", "--include-dashboard=false"]
    return [*command, "--head", *own]


def private_folder(port):
    """Ray keeps its sockets there, whose paths have to be short. It is emptied, or every start would leave its logs."""
    folder = os.path.join(tempfile.gettempdir(), f"infdeploy-ray-{getpass.getuser()[:12]}-{port}")
    shutil.rmtree(folder, ignore_errors=True)
    os.mkdir(folder, 0o700)
    return folder


def serve_application(given, folder):
    import ray
    from ray import serve

    # `ray start` writes this file last.
    wait_for(lambda: os.path.exists(os.path.join(folder, "ray_current_cluster")), "the head to start")
    ray.init(address=given.head, _node_ip_address=given.address, _temp_dir=folder, namespace="serve")
    module, _, name = given.application.partition(":")
    application = getattr(importlib.import_module(module), name)
    serve.start(proxy_location="HeadOnly", http_options={"host": given.host, "port": given.port})
    on_head = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
    health = serve.deployment(Health, ray_actor_options=on_head, logging_config={"enable_access_log": False})
    serve.run(health.bind(), name="infdeploy-health", route_prefix="/health")
    wait_for(lambda: sum(node["Alive"] for node in ray.nodes()) >= given.nodes, f"{given.nodes} nodes")
    serve.run(application if isinstance(application, serve.Application) else application({}), name=APPLICATION)
    print(f"Serving {given.application} on {given.nodes} node(s)", flush=True)


class Health:
    """Ray's own routes pass while no replica runs. Once it has been up, a cluster that lost some still serves."""

    has_run = False

    def __call__(self, request):
        from ray import serve
        from starlette.responses import JSONResponse

        found = serve.status().applications.get(APPLICATION)
        status = found.status.value if found else "NOT_STARTED"
        self.has_run |= status == "RUNNING"
        parts = found.deployments.values() if found else ()
        can_answer = all(one.status == "HEALTHY" or one.replica_states.get("RUNNING") for one in parts)
        return JSONResponse({"status": status}, 200 if found and self.has_run and can_answer else 503)


def is_listening(address):
    with contextlib.suppress(OSError), socket.create_connection(address, 5):
        return True
    return False


def wait_for(condition, what):
    deadline = time.monotonic() + MEETING_SECONDS
    if not condition():
        print(f"Waiting for {what}", flush=True)
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {MEETING_SECONDS}s for {what}")
        time.sleep(0.2)


def leave_with(node):
    print(f"ERROR: ray start ended with status {node.wait()}", flush=True)
    leave(1)


def leave(status):
    """Requests were drained before a stop, and a cluster that lives in memory has nothing to save."""
    try:
        importlib.import_module("ray")
        # Ray brings it.
        import psutil

        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
    finally:
        os._exit(status)


if __name__ == "__main__":
    try:
        main()
    except Exception:
        traceback.print_exc()
        leave(1)
