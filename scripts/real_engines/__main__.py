"""Installs the parsers and the servers that the tests use: `python -m scripts.real_engines`."""

from concurrent.futures import ThreadPoolExecutor

from scripts.real_engines import TESTED, serving
from scripts.real_engines.installing import environment_of

with ThreadPoolExecutor() as pool:
    list(pool.map(environment_of, TESTED, TESTED.values()))
    if not serving.why_unavailable():
        list(pool.map(lambda server: server.install(), serving.SERVERS.values()))
