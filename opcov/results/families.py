"""Which models are variants of one architecture, so that a ranking can count them once."""

import re
from collections import Counter
from collections.abc import Iterable

_SUITES = "starter|torchbench|zoo|torchvision|timm|hf"
# Past the library's name, the first word: `qwen` in `qwen2_moe`, `Flux` in `FluxControlNetModel`.
_FAMILY = re.compile(rf"(?:{_SUITES}):(?:.*/|(?<=zoo:)\w+\.|(?:hf|timm|pytorch)_)?([A-Z]*[a-z]*)")


def family_of(model: str) -> str:
    """Across suites, by name. A model of the user's own is a family by itself."""
    found = _FAMILY.match(model)
    return f":{found[1].lower()}" if found and found[1] else model


def shares(models: Iterable[str]) -> dict[str, float]:
    """A weight for each model, such that each family weighs 1."""
    families = {model: family_of(model) for model in models}
    sizes = Counter(families.values())
    return {model: 1 / sizes[family] for model, family in families.items()}
