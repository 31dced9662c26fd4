"""The zoo's names and its bundle. Nothing here imports torch."""

import importlib.metadata
from collections.abc import Iterable, Iterator
from pathlib import Path

from opcov.records.modes import GENERATE
from opcov.records.traces import Trace
from opcov.tracers import bundles
from opcov.tracers.messages import Target

NAME = "zoo"
LIBRARIES = ("transformers", "timm", "diffusers")
# What the bundle holds of each model.
MODES = ("eager", "export", "train")
# Slow imports that many of a library's models need.
SHARED = {
    "transformers": (
        *("transformers.models.llama.modeling_llama", "transformers.image_processing_backends"),
        *("transformers.integrations.moe", "transformers.models.auto.image_processing_auto"),
    )
}
BUNDLE = Path(__file__).with_name("traces")


def bundled_files(folder: Path = BUNDLE) -> dict[str, Path]:
    return dict(sorted(bundles.files_in(folder, NAME).items()))


def target_of(name: str) -> Target:
    location = name.partition(":")[2]
    plain = location.removesuffix(f".{GENERATE}")
    return Target(name, NAME, plain) if plain == location else Target(name, NAME, plain, GENERATE)


def library_of(name: str) -> str:
    return name.partition(":")[2].partition(".")[0]


def builder_of(library: str) -> str:
    """The module that lists a library's architectures with `names`, and has their `build`."""
    return f"{__package__}.{library}_models"


def installed_version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None


def other_versions(traces: Iterable[Trace]) -> Iterator[str]:
    """Says where an installed library is not the one that these were traced with."""
    libraries = ((library_of(trace.model), trace.versions) for trace in traces)
    for library, traced in {name: each[name] for name, each in libraries if name in each}.items():
        if (installed := installed_version(library)) not in (None, traced):
            yield (
                f"The zoo was traced with {library} {traced}, and {installed} is installed. "
                "Name one model without a glob to check that version of it."
            )
