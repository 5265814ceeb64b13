"""What counts as ready, under the real supervisord on this machine."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

import pytest

from tests.harness.lab.commands import wait_until
from tests.harness.project import CHECKOUT, STANDIN, custom, local_service, read_until


def get(port, path="/debug"):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://127.0.0.1:{port}{path}", timeout=30
    ) as reply:
        return json.load(reply)


@pytest.mark.parametrize(
    ("fault", "keys", "code"),
    [
        ("hang", {"readiness": {"request_timeout": "1s"}}, "hung"),
        ("no-tokens", {}, "no-tokens"),
        ("never-ready", {"readiness": {"timeout": 2}}, "not-ready"),
        ("garbage", {"checks": [{"prompt": "The capital of France?", "expect": "(?i)paris"}]}, "check-failed"),
        ("ignore-key", {"api_key": {"command": ["echo", "a-key"]}}, "key-not-enforced"),
    ],
)
def test_a_server_that_only_looks_healthy_is_not_ready(local, fault, keys, code):
    chat = local_service(env={"STANDIN_FAULT": fault}, **keys)
    local.playbook(chat)
    assert local.report("up", status=1).codes == [code]
    with pytest.raises(OSError, match="refused"):
        get(chat["port"])


@pytest.mark.parametrize("task", ["completion", "embedding", "rerank"])
def test_each_task_is_proven_by_its_own_request(local, task):
    chat = local_service(readiness={"task": task, "warmup_requests": 2, "long_prompt": 0})
    local.playbook(chat)
    curl = local.report("up").column("curl")[0]
    # Two warm it up, and one is the look back.
    assert sum(task in request["path"] for request in get(chat["port"])["requests"]) == 3
    assert "error" not in json.loads(local.execute(["sh", "-c", curl]).stdout)


def test_another_process_on_the_port_does_not_count(local):
    """The release starts and never listens; a stranger takes its port meanwhile."""
    chat = local_service(template=custom("sh -c 'sleep 60'"), readiness={"timeout": 6})
    local.playbook(chat)
    with local.start("up", "--json") as run:
        read_until(run.stderr, "starting")
        with subprocess.Popen(
            [sys.executable, STANDIN, "--port", str(chat["port"])], stdout=subprocess.DEVNULL
        ) as stranger:
            try:
                findings = json.loads(run.communicate(timeout=120)[0])["findings"]
                assert get(chat["port"])["requests"] == []
            finally:
                stranger.kill()
    assert "not listening on port" in findings[-1]["message"]


def test_new_checks_are_run_without_a_restart(local):
    chat = local_service()
    local.playbook(chat)
    local.run("up")
    pid = get(chat["port"])["pid"]
    local.playbook({**chat, "checks": [{"prompt": "The capital of Italy?", "expect": "Rome"}]})
    assert local.report("up", status=1).codes == ["check-failed"]
    assert get(chat["port"])["pid"] == pid


def test_a_crashed_servers_workers_are_ended(local):
    command = f'sh -c \'sleep 300 & echo $! > worker; exec "$0" "$@"\' {sys.executable} {STANDIN}'
    chat = local_service(template=custom(command))
    local.playbook(chat)
    local.run("up")
    running = get(chat["port"])
    worker = (local.folder / running["cwd"] / "worker").read_text().strip()

    def state():
        return subprocess.run(["ps", "-o", "stat=", "-p", worker], capture_output=True, text=True).stdout.strip()

    assert state().startswith("S")
    os.kill(running["pid"], signal.SIGKILL)
    wait_until(lambda: state()[:1] in ("", "Z"), "the worker to be ended")


def test_a_terminal_gets_a_live_table(local):
    local.playbook(local_service(env={"STANDIN_LOAD_SECONDS": "3"}))
    controller, terminal = os.openpty()
    screen = []

    def read():
        with contextlib.suppress(OSError):
            screen.extend(iter(lambda: os.read(controller, 65536), b""))

    reader = threading.Thread(target=read)
    reader.start()
    command = [sys.executable, "-m", "infdeploy", "up", "-i", "prod.yml"]
    subprocess.run(
        command,
        stdout=terminal,
        stderr=terminal,
        env={**os.environ, "TERM": "xterm", "COLUMNS": "120"},
        check=True,
        timeout=120,
    )
    os.close(terminal)
    reader.join(30)
    shown = b"".join(screen).decode()
    assert "Loading safetensors" in shown and "\x1b[2K" in shown and "1 created" in shown


def python38():
    found = shutil.which("python3.8")
    works = found and subprocess.run([found, "-c", ""], capture_output=True).returncode == 0
    return found if works else next(map(str, Path.home().glob(".pyenv/versions/3.8*/bin/python3.8")), None)


@pytest.mark.skipif(not python38(), reason="there is no Python 3.8 here")
def test_a_host_needs_only_python_3_8(local):
    modules = (
        "import pkgutil, hostside; [__import__(m.name) for m in pkgutil.walk_packages(hostside.__path__, 'hostside.')]"
    )
    shutil.copytree(CHECKOUT / "src/infdeploy/hostside", local.folder / "hostside")
    subprocess.run([python38(), "-S", "-c", modules], cwd=local.folder, check=True)

    local.playbook(local_service(api_key={"command": ["echo", "a-key"]}))
    for command in (["up"], ["restart"], ["logs"], ["gc"], ["down", "--yes"]):
        local.run(*command, "-e", f"ansible_python_interpreter={python38()}")
