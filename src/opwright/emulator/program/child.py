"""Importing this emulates the GPU in a program that an emulated program has started."""

import json
import os

from opwright.emulator.program import setting_up

if handed_down := os.environ.get(setting_up.HANDED_DOWN):
    setting_up.join(**json.loads(handed_down))
