"""The folder of repros that hold a user's own values, apart from all that people share."""

import re
from collections.abc import Mapping
from pathlib import Path

from opcov.formats.files import prepare_folder, short_hash, write_atomically

# Hidden, so that neither `*` nor GitHub's upload-artifact takes it along with the output folder.
FOLDER = ".private"
_NOTICE = (
    "# PRIVATE: this file holds values from your model's weights and inputs, because made-up ones\n"
    "# do not show the fault. Do not commit it, and share it only with whoever may see those.\n"
)


def private_file(backend: str, blocker: str) -> str:
    name = re.sub(r"\W+", "_", f"{backend[:20]}_{blocker.rpartition(':')[2][:60]}", flags=re.ASCII)
    return f"{FOLDER}/{name}_{short_hash(backend + blocker)}.py"


def write_private(out: Path, scripts: Mapping[str, str]) -> None:
    if not scripts:
        return
    prepare_folder(out / FOLDER)
    (out / FOLDER).chmod(0o700)
    write_atomically(out / FOLDER / ".gitignore", b"*\n")
    for path, script in scripts.items():
        write_atomically(out / path, (_NOTICE + script).encode())
