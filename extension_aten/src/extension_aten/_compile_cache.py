# Support file: `opwright update` replaces it, unless you have edited it.
"""Makes `torch.compile` notice when this package has been edited, rebuilt or upgraded.

`torch.compile` caches compiled code on disk. The cache key has each operator's name, but not its
backward, fake kernel or other rules. So after you change those, it would keep using the old ones.
"""

import hashlib
from pathlib import Path
from typing import Any

import torch.compiler.config


def add_package_to_key() -> None:
    """Add a digest of the package's files to `torch.compiler.config.cache_key_tag`."""
    folder, digest = Path(__file__).parent, hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.parent.name != "__pycache__":
            digest.update(bytes(path.relative_to(folder)))
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    ours = digest.hexdigest()[:16]

    # Install a property: an assigned tag would apply to this thread only, and only until the
    # program set its own tag. Another package made from a template may have installed one already.
    settings: Any = type(torch.compiler.config)
    earlier = vars(settings).get("cache_key_tag")

    def tag(config: Any) -> str:
        theirs = earlier.fget(config) if earlier else config.__getattr__("cache_key_tag")
        return " ".join(sorted({*theirs.split(), ours}))

    settings.cache_key_tag = property(tag)
