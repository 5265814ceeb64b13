"""Does, as it is imported, the work that is the same for every command. Only the forks' parent imports it."""

import gc
import importlib
import pkgutil

import fabric.main  # noqa: F401

import infdeploy
from infdeploy.documents.schema_files import reference_to, validator_for
from infdeploy.engines.roles import Engines
from infdeploy.findings import NOWHERE, Findings
from infdeploy.hostside.loader import bytecode_version
from infdeploy.ssh import bootstrap

for module in pkgutil.walk_packages(infdeploy.__path__, "infdeploy."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)

bootstrap.sources(bytecode_version())
bootstrap.watchdog_archive()
for schema in ("inventory", "playbook"):
    validator_for(reference_to(schema, ""))
engines = Engines([])
for name in engines.names():
    engines.get(name, NOWHERE, Findings())
gc.freeze()
