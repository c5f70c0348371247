"""Every example, by our name for it and by the names of CK's binaries."""

from __future__ import annotations

from ck_mlir.cli.programs.examples import attention, batches, contractions, convs, gemms, tile
from ck_mlir.cli.programs.examples.example import Example

_KINDS = gemms, batches, contractions, convs, attention, tile
EXAMPLES: dict[str, Example] = {name: row for module in _KINDS for name, row in module.EXAMPLES.items()}

# Each name that an example goes by: its own name, and the example as that binary has it.
NAMES: dict[str, tuple[str, Example]] = {
    alias: (name, example.but(**changes))
    for name, example in EXAMPLES.items()
    for alias, changes in {name: {}, **example.binaries}.items()
}
