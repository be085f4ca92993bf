"""Audit PyTorch custom operators, and start new ones from tested templates."""

from opwright.templates import template_path

__all__ = ["template_path"]
