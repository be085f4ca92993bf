# Support file: `opwright update` replaces it, unless you have edited it.
"""Makes `torch.compile` notice when this package has been edited, rebuilt or upgraded.

The compiler keeps its work on disk, under a key that names each operator but knows nothing of its
backward, its fake kernel or its other rules. It would go on using the old ones.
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

    # A property, because an assigned value would hold for this thread alone, and only until the
    # program set a tag of its own. Another package from a template may have made one already.
    settings: Any = type(torch.compiler.config)
    earlier = vars(settings).get("cache_key_tag")

    def tag(config: Any) -> str:
        theirs = earlier.fget(config) if earlier else config.__getattr__("cache_key_tag")
        return " ".join(sorted({*theirs.split(), ours}))

    settings.cache_key_tag = property(tag)
