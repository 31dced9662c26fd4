"""The files of a bundled suite, by model. Nothing here imports torch."""

from pathlib import Path

SUFFIX = ".json.xz"


def files_in(folder: Path, suite: str) -> dict[str, Path]:
    paths = sorted(folder.glob(f"*{SUFFIX}"))
    return {f"{suite}:{path.name.removesuffix(SUFFIX)}": path for path in paths}
