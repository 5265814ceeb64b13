"""Writes roles/ENGINE/flags/VERSION.json from the engine's own parser.

python -m scripts.flag_tables vllm 0.35.0
python -m scripts.flag_tables llama.cpp 9222 --program /opt/llama/bin/llama-server
"""

import argparse
import json
import re
import subprocess
from pathlib import Path
from typing import Any

from scripts import real_engines

ROLES = Path(__file__).parent.parent / "roles"
_HELP_COLUMN = 40
_NAMES = re.compile(r"(?:-{1,2}[\w.-]+,\s+)*-{1,2}[\w.-]+")


def llama_server_flags(program: str) -> dict[str, Any]:
    """Its parser is C++, and prints each flag with the shape of its value."""
    text = subprocess.run([program, "--help"], capture_output=True, text=True, check=True, timeout=60).stdout
    flags = {}
    for entry in re.split(r"\n(?=-)", text):
        line = entry.partition("\n")[0]
        if line.startswith("---") or "has been removed" in " ".join(entry.split()):
            continue
        # A long heading has the line to itself.
        heading = line[:_HELP_COLUMN] if line[_HELP_COLUMN - 3 : _HELP_COLUMN].isspace() else line
        listed = _NAMES.match(heading)
        assert listed, line
        names, shape = re.split(r",\s+", listed[0]), heading[listed.end() :].strip()
        if "--help" not in names:
            flags.update(_llama_server_flag(names, shape, "comma-separated" in " ".join(entry.split())))
    return flags


def _llama_server_flag(names: list[str], shape: str, takes_commas: bool) -> dict[str, Any]:
    is_negative = [name.startswith("--no-") for name in names]
    split = is_negative.index(True) if any(is_negative) else len(names)
    while split and not names[split - 1].startswith("--") and split < len(names):
        split -= 1
    on, off = (names[:split], names[split:]) if split and not shape else (names, [])
    # The last spelling is the oldest, which most builds take.
    name = [name for name in on if name.startswith("--")][-1]
    choices = re.fullmatch(r"\{([\w,-]+)\}|\[([\w|-]+)\]", shape)
    takes_commas = bool(shape) and not choices and (takes_commas or "," in shape)
    entry = {
        "type": "text" if shape else "switch",
        "takes": "many" if re.fullmatch(r"[A-Z_]+ [A-Z_]+", shape) else "commas" if takes_commas else "",
        "choices": choices and sorted(re.split("[,|]", choices[1] or choices[2])),
        "aliases": [other for other in on if other != name],
        "off": sorted(off, key=lambda other: not other.startswith("--")),
    }
    return {name[2:]: {key: value for key, value in entry.items() if value}}


def write_table(engine: str, version: str, flags: dict[str, Any]) -> Path:
    # A line for each flag, so that two versions can be compared with diff.
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(flags.items()))
    path = ROLES / engine / "flags" / f"{version}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{{\n{lines}\n}}\n")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", choices=["vllm", "sglang", "llama.cpp"])
    parser.add_argument("version")
    parser.add_argument("--program", default="llama-server", help="for llama.cpp: the server of that build")
    given = parser.parse_args()
    if given.engine == "llama.cpp":
        flags = llama_server_flags(given.program)
    else:
        flags = real_engines.ask(given.engine, given.version).flags
    print(f"{write_table(given.engine, given.version, flags)}: {len(flags)} flags")


if __name__ == "__main__":
    main()
