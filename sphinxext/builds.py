"""Where a page compiles its native code."""

import os
from pathlib import Path


def fresh_builds(folder: Path) -> str:
    """Make an empty folder into a value for TORCH_EXTENSIONS_DIR, and return that.

    In torch's own cache, the lock of an interrupted build would make the next one wait for ever.
    The emulator's cache has no such lock, and names each product after its sources, so pages
    share that one.
    """
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torch_extensions")
    shared = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or default, "opwright_emulator").resolve()
    shared.mkdir(parents=True, exist_ok=True)
    folder.mkdir(exist_ok=True)
    (folder / shared.name).symlink_to(shared)
    return str(folder)
