"""Offers what the operator's machine runs itself, in a host's place: hubs, registries, downloads and timing.

It imports much of the standard library, so a run that may have nothing to fetch imports it only once it has.
"""

from .downloads.client import Blob
from .downloads.hub import Hub
from .downloads.model_files import describe_path, describe_repository
from .downloads.registry import Registry
from .downloads.snapshots import Meter, Snapshot
from .probing.bench import WARMUPS, get_json, measure
from .probing.timing import Refused, Sample, Target, generate
from .staging.models import hub_for, read_contents
from .system.disk import write_text
from .system.http import VERIFIED
from .system.threads import exclusively

__all__ = [
    "VERIFIED",
    "WARMUPS",
    "Blob",
    "Hub",
    "Meter",
    "Refused",
    "Registry",
    "Sample",
    "Snapshot",
    "Target",
    "describe_path",
    "describe_repository",
    "exclusively",
    "generate",
    "get_json",
    "hub_for",
    "measure",
    "read_contents",
    "write_text",
]
