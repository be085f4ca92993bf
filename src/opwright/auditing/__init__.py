"""The audit. `runner` is the way in, and docs/architecture.md has a map. Nothing here is public."""
