"""Python runs this as it starts. It emulates the GPU as soon as the program imports torch."""

import importlib.machinery
import importlib.util
import os
import sys

from opwright_imports import after_import  # type: ignore[import-not-found]

sys.path.remove(os.path.dirname(__file__))
if hidden := importlib.machinery.PathFinder.find_spec("sitecustomize"):
    hidden.loader.exec_module(importlib.util.module_from_spec(hidden))  # type: ignore[union-attr]

# Opwright's own modules import torch, and must not be half imported when we need them.
if importlib.util.find_spec("opwright"):
    after_import("torch", lambda _: importlib.import_module("opwright"))
    after_import("opwright", lambda _: importlib.import_module("opwright.emulator.program.child"))
