"""The audit. `runner` is the way in, and `checks` lists what it runs. Nothing here is public."""
