"""torch_xla2, which is torchax under its older name."""

import os

from opcov.backends.torchax import Torchax
from opcov.records.backends import Settings


class TorchXla2(Torchax):
    import_name = "torch_xla2"
    # workaround.py is for torchax alone, so a detour would be of no use to offer.
    cure_kinds = ("twin", "decomposition")

    def __init__(self, name: str, settings: Settings) -> None:
        # Otherwise the import starts JAX, whose threads do not survive a fork.
        os.environ["DISABLE_XLA2_PJRT_TEST"] = "true"
        super().__init__(name, settings)
