"""Times the operators beside eager PyTorch, Inductor and the memory limit: `make bench`."""

import os

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
