"""Asks nvidia-smi for the host's GPUs and the processes on them."""

from __future__ import annotations

import contextlib
import re
import shutil
from typing import TYPE_CHECKING, Iterable, Iterator, Sequence

from ..shared.wire import HostError
from ..system import commands
from ..system.threads import exclusively, meanwhile

if TYPE_CHECKING:
    from ..shared.shapes.facts import SeenGpus


_FIELDS = ("index", "uuid", "memory.total", "memory.free", "driver_version", "mig.mode.current")
# A driver that does not know a field refuses the whole query. The newest is last.
_NEWER_FIELDS = ("compute_cap", "fabric.state", "fabric.status")
_FAULT = r"(?i)requires reset|unknown error|is lost"
_FABRIC_IS_SOUND = r"(?i)success|N/A|not supported"
_FABRIC_HINT = "which points at nvidia-fabricmanager"
_last_seen: dict[str, str] = {}
_last_names: dict[str, str] = {}


def observe() -> SeenGpus:
    """Lists the GPUs, and says why no new process can use them. That is no error yet: a service may need none."""
    if not shutil.which("nvidia-smi"):
        return _no_gpus("it has no nvidia-smi")
    try:
        topology, cuda, users = meanwhile(_smi, "topo", "-m"), meanwhile(_cuda_version), meanwhile(processes)
        rows, complaints = _gpu_rows()
        try:
            holders = users()
        except HostError:
            if not complaints:
                raise
            holders = []
        links, cuda_version = _nvlinks(topology()[1]), cuda()
    except HostError as error:
        return _no_gpus(error.message)
    complaints += _faults(rows)
    if rows:
        _last_seen.update(rows[0])
        _last_names.update({row["index"]: row["name"] for row in rows})
    return {
        "gpus": [
            {
                "index": int(row["index"]),
                "name": row["name"],
                "memory_mib": number(row["memory.total"]),
                "free_mib": number(row["memory.free"]),
                "compute_capability": number(row.get("compute_cap", "")),
                "mig": row["mig.mode.current"] == "Enabled",
                "nvlinks": links.get(int(row["index"]), []),
                "holders": [(pid, program) for gpu, pid, program in holders if gpu == row["uuid"]],
            }
            for row in rows
        ],
        "problem": complaints[0] if complaints else None,
        "driver_version": rows[0]["driver_version"] if rows else None,
        "cuda_version": cuda_version,
    }


def _no_gpus(problem: str) -> SeenGpus:
    return {"gpus": [], "problem": problem, "driver_version": None, "cuda_version": None}


def _faults(rows: Sequence[dict[str, str]]) -> Iterator[str]:
    """Yields what the GPUs' own rows say is wrong, the gravest first."""
    for row in rows:
        for name, cell in row.items():
            # The status means nothing until the state is "Completed".
            if name != "fabric.status" and re.search(_FAULT, cell):
                yield f"GPU {row['index']} says {cell}"
    for row in rows:
        if row.get("fabric.state") in ("In Progress", "Not Started"):
            yield f"the NVLink fabric of GPU {row['index']} is not up, {_FABRIC_HINT}"
    for row in rows:
        status = row.get("fabric.status", "N/A")
        if row.get("fabric.state") == "Completed" and not re.search(_FABRIC_IS_SOUND, status):
            yield f"GPU {row['index']} failed to join the NVLink fabric ({status}), {_FABRIC_HINT}"


def last_seen_driver() -> str | None:
    return _last_seen.get("driver_version")


def last_seen_name(index: int) -> str | None:
    return _last_names.get(str(index))


def processes() -> list[tuple[str, int, str]]:
    """Returns the GPU's UUID, the process id and its name, for each process that holds GPU memory."""
    status, lines = query("compute-apps", ("gpu_uuid", "pid", "process_name"))
    if status:
        raise HostError("driver", _complaint(lines), "repair the driver, or reboot the host")
    rows = ([cell.strip() for cell in line.split(",", 2)] for line in lines if line.count(",") >= 2)
    return [(uuid, int(pid), name) for uuid, pid, name in rows if pid.isdigit()]


@contextlib.contextmanager
def starting_on(indices: Iterable[int]) -> Iterator[None]:
    """Allows one start at a time on a shared GPU. An engine measures free memory, and fails if that moves meanwhile."""
    with contextlib.ExitStack() as held:
        for index in sorted(indices):
            held.enter_context(exclusively(f"GPU {index}"))
        yield


def _gpu_rows() -> tuple[list[dict[str, str]], list[str]]:
    """Returns a row for each GPU, and nvidia-smi's complaints.

    A lost GPU is a line of complaint among the healthy ones' rows.
    """
    for known in reversed(range(len(_NEWER_FIELDS) + 1)):
        fields = (*_FIELDS, *_NEWER_FIELDS[:known], "name")
        status, lines = query("gpu", fields)
        if not any("not a valid field" in line for line in lines):
            break
    cells = {line: [cell.strip() for cell in line.split(",", len(fields) - 1)] for line in lines if line.strip()}
    rows = {line: row for line, row in cells.items() if len(row) == len(fields) and row[0].isdigit()}
    others = [line for line in cells if line not in rows]
    failed = status or any(re.search(_FAULT, line) for line in others)
    return [dict(zip(fields, row)) for row in rows.values()], [_complaint(others)] if failed else []


def _cuda_version() -> str | None:
    """Returns the newest CUDA that the driver runs. Driver 610 renamed the line, and old ones have no --version."""
    for options in (["--version"], []):
        found = re.search(r"CUDA (?:UMD )?version\s*:\s*(\d+\.\d+)", "\n".join(_smi(*options)[1]), re.IGNORECASE)
        if found:
            return found[1]
    return None


def _nvlinks(matrix: list[str]) -> dict[int, list[int]]:
    rows = [re.sub(r"\x1b\[\d*m", "", line).split() for line in matrix]
    columns = [int(word[3:]) for word in (rows[0] if rows else ()) if re.fullmatch(r"GPU\d+", word)]
    return {
        int(row[0][3:]): [peer for peer, link in zip(columns, row[1:]) if link.startswith("NV")]
        for row in rows[1:]
        if row and re.fullmatch(r"GPU\d+", row[0])
    }


def number(cell: str) -> float | None:
    """Reads a cell as a number. It returns None for `[N/A]` and the like, which a GB10 gives for its memory."""
    return float(cell) if re.fullmatch(r"\d+(\.\d+)?", cell) else None


def _complaint(lines: list[str]) -> str:
    return "nvidia-smi says: " + " ".join(lines[:2]).strip()


def query(kind: str, fields: Sequence[str]) -> tuple[int, list[str]]:
    return _smi(f"--query-{kind}={','.join(fields)}", "--format=csv,noheader,nounits")


def _smi(*options: str) -> tuple[int, list[str]]:
    return commands.run(["nvidia-smi", *options], 30)
