"""`opwright audit`. The operators run in a worker process, so that a crash is only a finding."""
