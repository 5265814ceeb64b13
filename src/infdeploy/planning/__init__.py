"""From what the files ask for and what the hosts have, to steps. Nothing here does I/O."""
