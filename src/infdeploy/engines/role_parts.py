"""Defines the shapes of the mappings in an engine's role. `schemas/engine.schema.json` says what each key means."""

from collections.abc import Mapping, Sequence
from typing import NotRequired, TypedDict


class Disaggregation(TypedDict):
    """Names the flags that make a server the prefill or the decode side of a pair."""

    mode_flag: str
    bootstrap_port_flag: str
    address_env: str
    shared_flags: NotRequired[Sequence[str]]


class Exporter(TypedDict, total=False):
    """Says when the engine serves Prometheus metrics."""

    on_flag: str
    off_flag: str
    needs_key: bool


class TaskRules(TypedDict, total=False):
    """Says how the flags and the model decide what a server can be asked."""

    flags: Mapping[str, str]
    follows_model: bool
    pools_packaged_models: bool
    overrides_flag: str
    chat_flags: Sequence[str]


class ListeningFlags(TypedDict, total=False):
    """Names the flags that change how a server is reached."""

    tls: Sequence[str]
    prefix_flag: str
    refused: Mapping[str, str]


class RemovedFlag(TypedDict, total=False):
    """Says what becomes of a flag that newer versions lack."""

    since: str
    to: Sequence[str]
    moves: Mapping[str, str]
    into: str
    drop: str
    fix: str


class SpeculationFlags(TypedDict, total=False):
    """Names the flag for each part of a template's speculative decoding."""

    method: str
    methods: Mapping[str, str]
    draft_model: str
    tokens: str
    verified_tokens: str
    with_tokens: Mapping[str, object]
    others_into: str


class RankWiring(TypedDict, total=False):
    """Says how the ranks of a replica that spans hosts are started."""

    args: Sequence[str]
    follower_args: Sequence[str]
    env: Mapping[str, str]
    refused: Mapping[str, str]
    counted_by_template: bool
    launcher: str
    token_env: str
