"""Runs SGLang's router, and keeps its workers as a file lists them. Written by infdeploy.

The router forgets its workers when it restarts, and takes their keys at its start only as arguments.

Usage: keeper.py WORKERS_FILE PORT METRICS_PORT PROGRAM [ARGUMENT...]
"""

import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
import threading
import time

NOBODY = 65534
LOOK_SECONDS, AUDIT_SECONDS, RETRY_SECONDS = 0.05, 1, 3
FAILURES = (OSError, ValueError, http.client.HTTPException)


def ask(address, method, path, body=None, key=None):
    headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {key}"} if key else {})}
    with contextlib.closing(http.client.HTTPConnection(address, timeout=30)) as connection:
        connection.request(method, path, body and json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, response.read()


class Keeper:
    def __init__(self, path, port):
        self.path, self.address = path, f"127.0.0.1:{port}"
        self.wanted, self.added, self.adding = {}, {}, {}

    def has_news(self):
        earlier = self.wanted
        with contextlib.suppress(*FAILURES), open(self.path) as stream:
            self.wanted = {worker["url"]: worker for worker in json.load(stream)}
        return self.wanted != earlier

    def follow(self):
        listed = {one["url"]: one["id"] for one in json.loads(ask(self.address, "GET", "/workers")[1])["workers"]}
        for url, number in listed.items():
            if url not in self.wanted or self.added.get(url) != self.wanted[url]:
                ask(self.address, "DELETE", f"/workers/{number}")
        for url, worker in self.wanted.items():
            if url in listed:
                self.adding.pop(url, None)
            elif url not in self.adding or not self.adding[url].is_alive():
                self.adding[url] = threading.Thread(target=self.add, args=(worker,), daemon=True)
                self.adding[url].start()

    def add(self, worker):
        """Only one that answers: the router would wait for it, and take whatever came up there later."""
        with contextlib.suppress(*FAILURES):
            status, _ = ask(worker["url"][len("http://") :], "GET", worker["health"], key=worker["api_key"])
            if status == 200 and self.wanted.get(worker["url"]) == worker:
                self.added[worker["url"]] = worker
                ask(self.address, "POST", "/workers", worker)
                time.sleep(RETRY_SECONDS)


def give_up_root():
    if os.geteuid() == 0:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)


def main(path, port, metrics_port, *command):
    places = ["--host=127.0.0.1", f"--port={port}", "--prometheus-host=127.0.0.1", f"--prometheus-port={metrics_port}"]
    # Replicas are reached directly, whatever proxy the host has.
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    router = subprocess.Popen([*command, *places], preexec_fn=give_up_root, cwd="/", env=env)
    signal.signal(signal.SIGTERM, lambda *_: router.terminate())
    keeper, due = Keeper(path, port), 0.0
    try:
        while router.poll() is None:
            if keeper.has_news() or time.monotonic() > due:
                with contextlib.suppress(*FAILURES):
                    due = 0.0
                    keeper.follow()
                    due = time.monotonic() + AUDIT_SECONDS
            time.sleep(LOOK_SECONDS)
    finally:
        router.kill()
    sys.exit(router.wait())


if __name__ == "__main__":
    main(*sys.argv[1:])
