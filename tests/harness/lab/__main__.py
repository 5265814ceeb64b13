"""usage: python -m tests.harness.lab COMMAND

prepare     install and build what labs need
up          leave three hosts running, and write .lab/inventory.yml
run CMD...  run a command in that lab's network
shell       open a shell there
down        remove that lab
"""

import os
import sys

from tests.harness.lab import hub_models, machine, parts, playground
from tests.harness.lab.commands import CommandFailed, LabError


def main(argv):
    reason = machine.why_unavailable()
    match argv:
        case ["prepare"] if reason:
            print(f"lab: its tests will be skipped: {reason}")
        case ["up" | "run" | "shell" | "down", *_] if reason:
            raise LabError(reason)
        case ["prepare"]:
            parts.prepare()
            for model in hub_models.ALL:
                model.download()
        case ["up"]:
            playground.up()
        case ["run", *command] if command:
            playground.enter(command)
        case ["shell"]:
            playground.enter([os.environ.get("SHELL", "sh")])
        case ["down"]:
            playground.down()
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (LabError, CommandFailed) as error:
        sys.exit(f"lab: {error}")
