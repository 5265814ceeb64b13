#!/usr/bin/env python3
"""A stand-in for nvidia-smi that answers --query-gpu, --query-compute-apps, -L, topo -m and --version.

It reports eight idle H100s, unless the JSON file named by $STANDIN_GPUS_FILE or /etc/standin-gpus.json says otherwise:

  gpus             a count, or a list of fields that differ from an H100's: [{"name": "NVIDIA L40S",
                   "memory.total": 46068}, {"memory.total": "[N/A]"}]
  compute_apps     [{"gpu": 0, "pid": 4242, "process_name": "python3", "used_memory": 70000}]; counts as used memory
  engines          a number: running stand-in engines hold memory on their GPUs, unless their fault is "cpu", and are
                   listed with it added to their process ids, as in another namespace
  driver_version   "590.48.01"
  cuda_version     "13.1"
  nvlink           groups of indices that are joined: [[0, 2], [1, 3]]; by default all are
  lost             indices of GPUs that have fallen off the bus
  driver_mismatch  true: fail as after a driver upgrade with no reboot
"""

import json
import os
import sys
import time
import zlib

DEFAULTS = {"gpus": 8, "compute_apps": [], "driver_version": "590.48.01", "cuda_version": "13.1"}
H100 = {
    "name": "NVIDIA H100 80GB HBM3",
    "memory.total": 81559,
    "memory.reserved": 479,
    "compute_cap": "9.0",
    "compute_mode": "Default",
    "persistence_mode": "Enabled",
    "mig.mode.current": "Disabled",
    "mig.mode.pending": "Disabled",
    "fabric.state": "Completed",
    "fabric.status": "Success",
    "pstate": "P0",
    "utilization.gpu": 0,
    "utilization.memory": 0,
    "temperature.gpu": 41,
    "power.draw": 69.25,
    "power.limit": 700.0,
    "ecc.errors.uncorrected.volatile.total": 0,
    "clocks_throttle_reasons.active": "0x0000000000000001",
}
GPU_ALIASES = {"gpu_name": "name", "gpu_uuid": "uuid", "gpu_bus_id": "pci.bus_id", "gpu_serial": "serial"}
APP_ALIASES = {"used_memory": "used_gpu_memory", "name": "process_name"}
APP_FIELDS = ["timestamp", *GPU_ALIASES, "pid", "process_name", "used_gpu_memory"]
UNITS = {"memory": "MiB", "used_gpu_memory": "MiB", "utilization": "%", "power": "W"}


def fail(status, message):
    # The real program reports errors on standard output.
    print(message)
    sys.exit(status)


def load_settings():
    try:
        with open(os.environ.get("STANDIN_GPUS_FILE", "/etc/standin-gpus.json")) as file:
            settings = {**DEFAULTS, **json.load(file)}
    except FileNotFoundError:
        return DEFAULTS
    if "engines" in settings:
        settings["compute_apps"] = [*settings["compute_apps"], *running_engines(settings["engines"])]
    return settings


def running_engines(pid_offset):
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/cmdline") as command, open(f"/proc/{pid}/environ") as environment:
                is_engine = "standin-engine" in command.read()
                variables = dict(entry.partition("=")[::2] for entry in environment.read().split("\0"))
        except (OSError, ValueError):
            continue
        if is_engine and "cpu" not in variables.get("STANDIN_FAULT", ""):
            for gpu in filter(None, variables.get("CUDA_VISIBLE_DEVICES", "").split(",")):
                yield {"gpu": int(gpu), "pid": int(pid) + pid_offset, "used_memory": 70000}


def describe_gpus(settings):
    listed = [{}] * settings["gpus"] if isinstance(settings["gpus"], int) else settings["gpus"]
    host = zlib.crc32(os.uname().nodename.encode())
    gpus = []
    for index, changes in enumerate(listed):
        gpu = {
            **H100,
            "timestamp": time.strftime("%Y/%m/%d %H:%M:%S.000"),
            "driver_version": settings["driver_version"],
            "count": len(listed),
            "index": index,
            "uuid": f"GPU-{host:08x}-1ab0-4000-8000-{index:012x}",
            "serial": f"{host:010d}{index:03d}",
            "pci.bus_id": f"00000000:{0x18 + index * 8:02X}:00.0",
            "memory.used": sum(app["used_memory"] for app in settings["compute_apps"] if app["gpu"] == index),
            **changes,
        }
        try:
            free = max(0, gpu["memory.total"] - gpu["memory.reserved"] - gpu["memory.used"])
        except TypeError:
            free = "[N/A]"
        gpus.append({"memory.free": free, **gpu})
    return gpus


def describe_apps(settings, gpus):
    return [
        {
            "timestamp": gpu["timestamp"],
            **{field: gpu[source] for field, source in GPU_ALIASES.items()},
            "pid": app["pid"],
            "process_name": app.get("process_name", "python3"),
            "used_gpu_memory": app["used_memory"],
        }
        for gpu in gpus
        for app in settings["compute_apps"]
        if app["gpu"] == gpu["index"]
    ]


def option(*names):
    words = sys.argv[1:]
    for position, word in enumerate(words):
        name, equals, value = word.partition("=")
        if name in names:
            return value if equals else "".join(words[position + 1 : position + 2])
    return None


def select(gpus):
    wanted = option("-i", "--id")
    if wanted is None:
        return gpus
    return [gpu for gpu in gpus if {str(gpu["index"]), gpu["uuid"], gpu["pci.bus_id"]} & set(wanted.split(","))]


def cell(value, unit):
    text = f"{value:.2f}" if isinstance(value, float) else str(value)
    return f"{text} {unit}" if unit and not isinstance(value, str) else text


def print_csv(query, rows, known, aliases):
    style = (option("--format") or "").split(",")
    if "csv" not in style:
        fail(2, "\"--format=\" switch is missing. Please run 'nvidia-smi -h' for help.")
    fields = [aliases.get(field, field) for field in query.split(",")]
    for field in fields:
        if field not in known:
            fail(2, f'Field "{field}" is not a valid field to query.\n')
    units = {field: UNITS.get(field.split(".")[0]) for field in fields}
    if "noheader" not in style:
        print(", ".join(f"{field} [{units[field]}]" if units[field] else field for field in fields))
    for row in rows:
        print(", ".join(cell(row.get(field, "[N/A]"), "nounits" not in style and units[field]) for field in fields))


def print_topology(indices, groups):
    def link(one, other):
        joined = groups is None or any({one, other} <= set(group) for group in groups)
        return " X " if one == other else "NV18" if joined else "SYS"

    print("\t\x1b[4m" + "".join(f"GPU{index}\t" for index in indices) + "CPU Affinity\tNUMA Affinity\x1b[0m")
    for one in indices:
        print("\t".join([f"GPU{one}", *(link(one, other) for other in indices), "0-55", "0"]))


def main():
    settings = load_settings()
    driver, cuda = settings["driver_version"], settings["cuda_version"]
    library = ".".join(driver.split(".")[:2])
    if settings.get("driver_mismatch"):
        fail(18, f"Failed to initialize NVML: Driver/library version mismatch\nNVML library version: {library}")
    gpus = select(describe_gpus(settings))
    if not gpus:
        fail(6, "No devices were found")
    if query := option("--query-gpu"):
        lost = [gpu for gpu in gpus if gpu["index"] in settings.get("lost", ())]
        print_csv(query, [gpu for gpu in gpus if gpu not in lost], set().union(*gpus), GPU_ALIASES)
        for gpu in lost:
            fail(15, f"Unable to determine the device handle for GPU{gpu['index']}: {gpu['pci.bus_id']}: Unknown Error")
    elif sys.argv[1:] == ["topo", "-m"]:
        print_topology([gpu["index"] for gpu in gpus], settings.get("nvlink"))
    elif query := option("--query-compute-apps"):
        print_csv(query, describe_apps(settings, gpus), APP_FIELDS, APP_ALIASES)
    elif option("-L", "--list-gpus") is not None:
        for gpu in gpus:
            print(f"GPU {gpu['index']}: {gpu['name']} (UUID: {gpu['uuid']})")
    elif option("--version") is not None:
        lines = {"NVIDIA-SMI version": driver, "NVML version": library, "DRIVER version": driver, "CUDA Version": cuda}
        print("\n".join(f"{label:<20}: {value}" for label, value in lines.items()))
    elif not sys.argv[1:]:
        print(f"| NVIDIA-SMI {driver:<22} Driver Version: {driver:<14} CUDA Version: {cuda:<8} |")
    else:
        fail(2, "Invalid combination of input arguments. Please run 'nvidia-smi -h' for help.")


if __name__ == "__main__":
    main()
