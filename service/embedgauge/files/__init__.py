"""Users' files: a reader for each format, and the one way to write a file."""

import os
from pathlib import Path


def write_whole(path: Path, content: bytes) -> None:
    """A full disk or an interrupt leaves any earlier file as it was."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
