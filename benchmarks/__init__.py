"""Run each from the repository's root, as in `python -m benchmarks.layer --help`.

All ranks share one GPU, each on a lane of SMs, so these measure launches, synchronisation and
memory traffic. They do not measure NVLink. Every timed result is checked.
"""

import os

os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # Lanes need a queue each.
