#!/usr/bin/python3 -I
"""Runs on a lab host, and removes what a test left there. Its argument is the private registry's address."""

import contextlib
import glob
import os
import pwd
import shutil
import signal
import subprocess
import sys
from pathlib import Path

HOMES = ["/root", "/home/*"]
UNIT_FILES = [f"/{top}/systemd/system/{wants}infdeploy*" for top in ("etc", "run") for wants in ("", "*.wants/")]
STATE = [
    *(f"{parent}/infdeploy*" for parent in ("/var/lib", "/var/cache", "/var/log", "/etc", "/run", "/run/lock", "/tmp")),
    *(f"{home}/{name}" for home in HOMES for name in (".local/state/infdeploy", ".cache/infdeploy", ".docker")),
]
CREATED = Path("/var/lib/lab/created")
ORIGINALS = Path("/var/lib/lab/originals")


def run(*argv):
    """Failures are expected here: a unit may not be running, a container may be removing itself."""
    return subprocess.run(argv, capture_output=True, text=True, timeout=60).stdout


def remove(*paths):
    for path in map(Path, paths):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def matching(patterns):
    return [path for pattern in patterns for path in glob.glob(pattern)]


def undo_writes():
    if CREATED.exists():
        remove(*CREATED.read_text().splitlines())
    for original in ORIGINALS.rglob("*"):
        if original.is_symlink() or not original.is_dir():
            run("cp", "--archive", "--remove-destination", original, "/" / original.relative_to(ORIGINALS))
    remove(CREATED.parent)


def end_stray_processes():
    """End what came in by SSH or Host.run and stayed, such as a supervisord and its programs."""
    spared = {os.getpid(), int(run("systemctl", "show", "--property=MainPID", "--value", "ssh"))}
    # A second pass catches a child that was forked during the first.
    for _ in range(2):
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                cgroup = (process / "cgroup").read_text().splitlines()[-1].removeprefix("0::")
                if int(process.name) not in spared and cgroup.startswith(("/system.slice/ssh.service", "/..")):
                    os.kill(int(process.name), signal.SIGKILL)


def remove_units():
    listing = run("systemctl", "list-units", "--all", "--plain", "--no-legend", "infdeploy*")
    units = [line.split()[0] for line in listing.splitlines()]
    if units:
        # Queue the stop first, so that the kill causes no restart; the kill cuts a slow shutdown short.
        run("systemctl", "stop", "--no-block", "--", *units)
        run("systemctl", "kill", "--signal=KILL", "--", *units)
        run("systemctl", "stop", "--", *units)
    if files := matching(UNIT_FILES):
        remove(*files)
        run("systemctl", "daemon-reload")
    run("systemctl", "reset-failed")


def remove_containers(private_registry):
    if not os.listdir("/var/lib/docker"):
        return
    if containers := run("docker", "ps", "--all", "--quiet").split():
        run("docker", "rm", "--force", "--volumes", *containers)
    run("docker", "network", "prune", "--force")
    run("docker", "volume", "prune", "--force")
    # A private image that stayed would let a later test pass without logging in.
    for reference in ("{{.Repository}}:{{.Tag}}", "{{.Repository}}@{{.Digest}}"):
        listed = run("docker", "images", "--digests", f"--format={reference}").split()
        if private := [name for name in listed if name.startswith(f"{private_registry}/") and "<none>" not in name]:
            run("docker", "rmi", *private)


def remove_service_account():
    with contextlib.suppress(KeyError):
        run("userdel", "--force", pwd.getpwnam("infdeploy").pw_name)


def main():
    if not os.path.exists("/etc/ssh/lab_authorized_keys"):
        sys.exit("this is not a lab host")
    undo_writes()
    end_stray_processes()
    remove_units()
    remove_containers(sys.argv[1])
    remove_service_account()
    remove(*matching(STATE))
    # The next test reuses the unit names, and must not read this one's log.
    run("journalctl", "--rotate", "--vacuum-size=1")


if __name__ == "__main__":
    main()
