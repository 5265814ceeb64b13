"""Writes Prometheus's configuration and target files, beside the built-in alert rules and dashboard."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence

import yaml

from infdeploy.host_names import fold
from infdeploy.monitoring.targets import Target
from infdeploy.resources import data_folder

_RULES = "alerts.yml"
_DASHBOARD = "dashboard.json"


def monitoring_files(targets: Sequence[Target]) -> dict[str, str]:
    """Returns the text of each file, by its path in one folder. Without a target there are none."""
    if not targets:
        return {}
    on_network = [target for target in targets if not target.only_from]
    by_host = defaultdict(list)
    for target in targets:
        if target.only_from:
            by_host[target.only_from].append(target)
    heading = "For a Prometheus on any machine."
    if by_host:
        heading += f" It cannot reach what listens on the loopback of {fold(by_host, 4)}."
    files = {"prometheus.yml": _configuration(heading, on_network)}
    for host, on_loopback in by_host.items():
        heading = f"For a Prometheus on {host}. It also scrapes what listens on that host's loopback."
        files[f"prometheus-{host}.yml"] = _configuration(heading, [*on_network, *on_loopback])
    shipped = {name: (data_folder("monitoring") / name).read_text() for name in (_RULES, _DASHBOARD)}
    return files | _target_files(targets) | shipped


def _target_files(targets: Sequence[Target]) -> dict[str, str]:
    groups = defaultdict(list)
    for target in targets:
        groups[_file_of(target)].append({"targets": [target.address], "labels": target.labels})
    return {path: json.dumps(listed, indent=2) + "\n" for path, listed in groups.items()}


def _configuration(heading: str, targets: Sequence[Target]) -> str:
    # A target's labels cannot carry a key, so each service that needs one has a job of its own.
    files_by_key: dict[str | None, set[str]] = defaultdict(set)
    for target in targets:
        files_by_key[target.key_of].add(_file_of(target))
    configuration = {
        "global": {"scrape_interval": "15s", "evaluation_interval": "15s"},
        "rule_files": [_RULES],
        "scrape_configs": [_job(key_of, sorted(files)) for key_of, files in files_by_key.items()],
    }
    return f"# Written by infdeploy. {heading}\n{yaml.safe_dump(configuration, sort_keys=False)}"


def _job(key_of: str | None, files: list[str]) -> Mapping[str, object]:
    key = {"authorization": {"credentials_file": f"keys/{key_of}"}} if key_of else {}
    return {"job_name": _job_name(key_of), **key, "file_sd_configs": [{"files": files}]}


def _job_name(key_of: str | None) -> str:
    return f"infdeploy-{key_of}" if key_of else "infdeploy"


def _file_of(target: Target) -> str:
    folder = f"targets/loopback/{target.only_from}" if target.only_from else "targets"
    return f"{folder}/{_job_name(target.key_of)}.json"
