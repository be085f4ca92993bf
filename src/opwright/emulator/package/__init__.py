"""`--package`: builds the extensions that a project's setup.py lists, and makes them importable."""
