"""Sets bounds far above any real file, so that a broken one is refused at once instead of exhausting memory."""

from infdeploy.findings import BadInput, Origin, bad_input

MAX_FILE_BYTES = 16 * 1024 * 1024
MAX_DEPTH = 64
# An alias counts as all that it stands for, in values and in characters.
MAX_VALUES = 1_000_000
MAX_CHARACTERS = 4 * MAX_FILE_BYTES
# A longer run of digits stays text: Python refuses to convert or print huge integers.
MAX_NUMBER_LENGTH = 100


def too_large(origin: Origin) -> BadInput:
    return bad_input(
        "too-large",
        f"the file is larger than {MAX_FILE_BYTES // 1024**2} MiB",
        "check that this is the file you meant, or split it",
        origin,
    )


def too_deep(origin: Origin) -> BadInput:
    return bad_input("too-deep", f"values are nested more than {MAX_DEPTH} deep", "flatten the structure", origin)


def too_many_values(origin: Origin) -> BadInput:
    return bad_input(
        "too-large",
        f"the file expands to more than {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters",
        "split the file, or use fewer aliases of aliases",
        origin,
    )
