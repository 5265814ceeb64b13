"""Installs the parsers that the tests ask: `python -m scripts.real_engines`."""

from concurrent.futures import ThreadPoolExecutor

from scripts.real_engines import TESTED
from scripts.real_engines.installing import environment_of

with ThreadPoolExecutor() as pool:
    list(pool.map(environment_of, TESTED, TESTED.values()))
