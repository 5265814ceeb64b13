"""The host's GPUs and the processes on them, from nvidia-smi."""

from __future__ import annotations

import shutil

from . import commands
from .calls import HostError, Json


def observe() -> Json:
    """`problem` says why the GPUs cannot be used. That is no error yet: a service may need none."""
    if not shutil.which("nvidia-smi"):
        return {"gpus": [], "problem": "it has no nvidia-smi"}
    try:
        rows, users = _query("gpu", "index,uuid,memory.total,name"), processes()
    except HostError as error:
        return {"gpus": [], "problem": error.message}
    gpus = [
        {
            "index": int(index),
            "name": name,
            "memory_mib": int(memory) if memory.isdigit() else None,
            "processes": [{"pid": pid, "name": program} for gpu, pid, program in users if gpu == uuid],
        }
        for index, uuid, memory, name in rows
        if index.isdigit()
    ]
    return {"gpus": gpus, "problem": None}


def processes() -> list[tuple[str, int, str]]:
    """The GPU's UUID, the process id and its name, for each process that holds GPU memory."""
    rows = _query("compute-apps", "gpu_uuid,pid,process_name")
    return [(uuid, int(pid), name) for uuid, pid, name in rows if pid.isdigit()]


def _query(kind: str, fields: str) -> list[list[str]]:
    status, lines = commands.run(["nvidia-smi", f"--query-{kind}={fields}", "--format=csv,noheader,nounits"], 30)
    if status:
        raise HostError("driver", "nvidia-smi fails: " + " ".join(lines[:2]), "repair the driver, or reboot the host")
    commas = fields.count(",")
    return [[cell.strip() for cell in line.split(",", commas)] for line in lines if line.count(",") >= commas]
