"""Python runs this as it starts. It emulates the GPU as soon as the program imports torch."""

import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any

from opwright_imports import after_import  # type: ignore[import-not-found]

sys.path.remove(os.path.dirname(__file__))
if hidden := importlib.machinery.PathFinder.find_spec("sitecustomize"):
    hidden.loader.exec_module(importlib.util.module_from_spec(hidden))  # type: ignore[union-attr]


def arrived(module: Any) -> None:
    from opwright.emulator.program import record, setting_up

    if module.__name__ == "opwright":
        setting_up.add_gpus(settings["gpus"], settings["reverse"])
        record.Record(*settings["record"]).keep()
        setting_up.hand_down(**settings)
    awaited.remove(module.__name__)
    if not awaited:  # the operators are defined
        setting_up.add_kernels(**settings["sources"])


# Opwright's own modules import torch, and must not be half imported when we need them. So all
# starts from the import of the package `opwright`, which holds next to nothing.
if "OPWRIGHT_EMULATE" in os.environ and importlib.util.find_spec("opwright"):
    settings = json.loads(os.environ["OPWRIGHT_EMULATE"])
    awaited = {"opwright", *settings["imports"]}
    after_import("torch", lambda _: importlib.import_module("opwright"))
    for name in list(awaited):
        after_import(name, arrived)
