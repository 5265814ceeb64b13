"""Reads a launch's model, address, secrets and flags, from wherever its engine lets them be given."""

from __future__ import annotations

import json
import posixpath
import re
import tomllib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from infdeploy.documents.reading import parse_document
from infdeploy.engines import dialects
from infdeploy.engines.roles import Engine
from infdeploy.engines.wording import text_of
from infdeploy.findings import BadInput, Findings
from infdeploy.hostside.shared.likely_secrets import is_secret_name
from infdeploy.hostside.shared.server_commands import CUSTOM
from infdeploy.importing.launch import Launch, with_home
from infdeploy.importing.ray_serve import RAY_SERVE, application_files
from infdeploy.importing.readers.following import MODEL_FLAGS
from infdeploy.importing.secret_values import holds_secret, traced
from infdeploy.importing.services.flags import Arguments, is_flag, read_arguments
from infdeploy.importing.services.paths import placed, placed_model
from infdeploy.importing.sources import Sources
from infdeploy.importing.unknowns import BLANK, UNKNOWN, computed

# The variables that stand in for the flags that a service has keys for.
_VARIABLES = {
    "llama.cpp": {"model": "LLAMA_ARG_MODEL", "hf-repo": "LLAMA_ARG_HF_REPO", "host": "LLAMA_ARG_HOST"}
    | {"port": "LLAMA_ARG_PORT"},
    "tgi": {"model-id": "MODEL_ID", "hostname": "HOSTNAME", "port": "PORT", "num-shard": "NUM_SHARD"},
    CUSTOM: {"host": "HOST", "port": "PORT"},
}
_LISTENS_EVERYWHERE = ("vllm", "tgi")
_SECRET_FLAGS = {"hf-token": "HF_TOKEN", "admin-api-key": "SGLANG_ADMIN_API_KEY"}
_KEY_LINE = re.compile(r"""^[ \t]*(server\.)?["']?api_key["']?[ \t]*=.*\n?""", re.MULTILINE)


class Secret(NamedTuple):
    # The variable that it came from, if any.
    variable: str | None
    value: str


@dataclass
class Settings:
    launch: Launch
    engine: Engine
    model: str = ""
    host: str = "127.0.0.1"
    port: str = ""
    flags: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, Secret] = field(default_factory=dict, repr=False)
    api_key: Secret | None = field(default=None, repr=False)
    # NInfer's own file, without its key.
    config: str | None = None
    # A Ray Serve application's inference.yaml and module.
    files: dict[str, str] | None = None
    # For a custom engine: the flag before its model, and its other arguments as they were spelt.
    model_flag: str = ""
    words: list[str] = field(default_factory=list)

    def leave(self, what: str, fix: str, code: str = "not-carried") -> None:
        """Warns of something that is not carried over."""
        self.launch = self.launch.leaving(what, fix, code=code)

    def secret(self, value: str, name: str | None = None) -> Secret:
        named = (key for key, one in self.launch.variables.items() if one == value and is_secret_name(key))
        found = UNKNOWN.fullmatch(value)
        is_named = found and not found[1].startswith(("OUTPUT_OF_", "ARGUMENT_")) and not BLANK.match(value)
        return Secret(found[1] if found and is_named else name or next(named, None), value)


def read_settings(launch: Launch, engine: Engine, sources: Sources) -> Settings:
    assert launch.command
    settings = Settings(launch, engine, env=dict(launch.env))
    version = dialects.version_in_image(engine, launch.container.image) if launch.container else None
    dialect, words = dialects.dialect_of(engine, version), launch.argv[launch.command.arguments :]
    arguments = read_arguments(words, dialect)
    for flag, variable in _VARIABLES.get(engine.name, {}).items():
        if variable in settings.env:
            arguments.flags.setdefault(flag, settings.env.pop(variable))
    if isinstance(arguments.flags.get("config"), str) and "config_flag" in engine.api_key:
        _read_config(settings, arguments, dialect, sources)
    _take_address(settings, arguments)
    _take_model(settings, arguments, sources)
    _take_secrets(settings, arguments)
    settings.flags = {name: placed(settings.launch, name, value) for name, value in arguments.flags.items()}
    paths = {
        name: value for name, value in settings.env.items() if value.startswith(("./", "../")) and ":" not in value
    }
    settings.env |= {name: placed(launch, name, value) for name, value in paths.items()}
    if engine.name == RAY_SERVE:
        settings.files, settings.flags = application_files(launch, sources), {}
        return settings
    if engine.name == CUSTOM:
        settings.words = _custom_words(settings, list(words), dialect)
        return settings
    for name in arguments.repeated:
        settings.leave(f"--{name} is given twice, and only the last one is kept", "check that it is the right one")
    for word in arguments.operands:
        what = f"nothing sets {word}, which may hold further arguments" if UNKNOWN.fullmatch(word) else None
        settings.leave(what or "an argument that belongs to no flag is left out", "add it to `args` if it is needed")
    return settings


def _read_config(settings: Settings, arguments: Arguments, dialect: dialects.Dialect, sources: Sources) -> None:
    path, launch = arguments.flags["config"], settings.launch
    file = sources.find(path, launch)
    text = sources.read(file) if file else launch.config
    is_toml = "." in settings.engine.api_key["config_key"]
    if text is None and posixpath.basename(path) == "key.yaml" and "/infdeploy-" in path:
        arguments.flags["api-key"] = computed("OUTPUT_OF_file")
    elif text is None:
        settings.leave(f"{path} is not at hand, so its settings are not read", "put a copy beside this file")
        if not is_toml:
            return
    elif is_toml:
        _read_toml(settings, arguments, text)
    else:
        try:
            document = parse_document(text, file, Findings())
        except BadInput:
            document = None
        if not isinstance(document, dict):
            settings.leave(f"{path} is no mapping of flags, so its settings are not read", "write them as `args`")
            return
        words = [word for key, value in document.items() for word in _as_words(key, value)]
        own = read_arguments(words, dialect)
        if arguments.operands:
            own.take("model", settings.engine.model_flag)
        arguments.flags = {**own.flags, **arguments.flags}
    del arguments.flags["config"]


def _as_words(key: str, value: object) -> list[str]:
    if value is None or value is False:
        return []
    if value is True:
        return [f"--{key}"]
    values = value if isinstance(value, list) else [value]
    return [f"--{key}", *(text_of(one, None) for one in values)]


def _read_toml(settings: Settings, arguments: Arguments, text: str) -> None:
    try:
        tables, kept = tomllib.loads(text), _KEY_LINE.sub("", text)
        server, model = dict(tables.get("server", {})), dict(tables.get("model", {})).get("path")
    except (ValueError, TypeError):
        settings.leave("the file after --config is no NInfer file, so its settings are not read", "correct it")
        return
    if server.get("api_key") and str(server["api_key"]) in kept:
        settings.leave("the file after --config has its key in a form that cannot be cut out", "copy it by hand")
    else:
        settings.config = kept
    for key in filter(server.get, ("host", "port", "api_key")):
        arguments.flags.setdefault(key.replace("_", "-"), str(server[key]))
    if model and not arguments.operands:
        arguments.operands.append(str(model))


def _take_address(settings: Settings, arguments: Arguments) -> None:
    engine, launch = settings.engine, settings.launch
    assert launch.command
    host = arguments.take(engine.host_flag, "host", "hostname", "server-name")
    port = arguments.take("port", "server-port")
    port = port or (arguments.take("-p") if engine.name == "tgi" else None)
    is_open = engine.name in _LISTENS_EVERYWHERE or launch.container
    default_host = "0.0.0.0" if is_open else "127.0.0.1"
    settings.host = host if isinstance(host, str) else default_host
    # TGI's image sets PORT.
    default = 80 if engine.name == "tgi" and launch.container else launch.command.default_port
    settings.port = port if isinstance(port, str) else str(default)


def _take_model(settings: Settings, arguments: Arguments, sources: Sources) -> None:
    engine = settings.engine
    own = (
        [flag[2:].replace("_", "-") for flag in MODEL_FLAGS] if engine.name == CUSTOM else [engine.model_flag, "model"]
    )
    from_hub, model = arguments.take(engine.hub_model_flag), arguments.take(*own)
    if model == "":
        # The variable that was to hold it is empty here.
        model = computed("MODEL")
    if from_hub and model:
        settings.leave("--model is left out, as --hf-repo names the weights", "set `model` if you meant that file")
    if arguments.operands and not from_hub and not (model and UNKNOWN.fullmatch(arguments.operands[0])):
        model = model or arguments.operands.pop(0)
    model = from_hub or model
    if not isinstance(model, str):
        return
    if engine.hub_model_flag or (engine.name == CUSTOM and "/" not in model):
        is_path = bool(engine.hub_model_flag) and not from_hub and not UNKNOWN.search(model)
        settings.model = placed(settings.launch, "model", model, is_path)
    else:
        settings.model, settings.launch = placed_model(settings.launch, model, sources.folder)
    # Clients ask for the model by the name that it was started with.
    if settings.model != with_home(model) and engine.served_name_flag:
        arguments.flags.setdefault(engine.served_name_flag, model)


def _take_secrets(settings: Settings, arguments: Arguments) -> None:
    engine, env = settings.engine, settings.env
    variable = engine.api_key.get("env", "")
    given, from_env = arguments.take("api-key"), env.pop(variable, None)
    keys = [one for one in (given if isinstance(given, list) else [given]) if isinstance(one, str) and one]
    keys = [key for one in keys for key in one.split(",")] if engine.hub_model_flag else keys
    if keys or from_env:
        settings.api_key = settings.secret(keys[0]) if keys else settings.secret(from_env or "", variable)
    elif arguments.take("api-key-file"):
        settings.api_key = Secret(None, computed("OUTPUT_OF_file"))
    if keys[1:]:
        settings.leave("only the first of its API keys is kept", "list them all in `api_key`, with a `gateway`")
    for flag, name in _SECRET_FLAGS.items():
        if isinstance(value := arguments.take(flag), str):
            env[name] = value
    hidden = [value for name, value in arguments.flags.items() if is_secret_name(name) and isinstance(value, str)]
    known = traced(settings.launch.variables, [*keys, *hidden, from_env or ""]) | traced(env)
    for name, value in list(env.items()):
        if value.startswith("-") and is_flag(value.split()[0]) and value.split()[0] in settings.launch.argv:
            # As in OPTIONS="--api-key ...". Its words are among the arguments by now.
            del env[name]
            continue
        is_switch = value.lower() in ("0", "1", "true", "false")
        if value and ((is_secret_name(name) and not is_switch) or holds_secret(value, known)):
            settings.secrets[name] = settings.secret(env.pop(name), name)
        elif is_secret_name(name) and not value:
            del env[name]
            settings.leave(f"{name} is empty here, and is left out", "add it to `secrets` if the server needs it")
    for name, value in list(arguments.flags.items()):
        is_secret = is_secret_name(name) and not isinstance(value, bool)
        if is_secret or holds_secret(value if isinstance(value, str) else json.dumps(value).replace('\\"', '"'), known):
            del arguments.flags[name]
            fix = "give the engine that through `secrets`, or add the rest of the flag to `args`"
            settings.leave(f"--{name.lstrip('-')} holds a secret, and is left out", fix)
    if holds_secret(settings.model, known):
        settings.model = computed("MODEL")


def _custom_words(settings: Settings, words: list[str], dialect: dialects.Dialect) -> list[str]:
    """Returns a custom engine's arguments. Nothing tells how it reads its flags, so each stays as it was spelt."""
    groups: list[list[str]] = []
    for word in words:
        if is_flag(word) or not groups:
            groups.append([])
        groups[-1].append(word)
    kept = []
    for group in groups:
        flag, name = group[0].partition("=")[0], next(iter(read_arguments(group, dialect).flags), None)
        if name is None:
            kept += group[1:]
        elif name in ("host", "hostname", "server-name", "port", "server-port"):
            kept += [flag, computed("PORT" if name.endswith("port") else "HOST")]
        elif flag in MODEL_FLAGS:
            settings.model_flag = flag
        elif name in settings.flags:
            kept += [placed(settings.launch, name, word) for word in group]
    settings.flags = {}
    if computed("PORT") not in kept:
        if computed("HOST") not in kept:
            kept += ["--host", computed("HOST")]
        kept += ["--port", computed("PORT")]
    return kept
