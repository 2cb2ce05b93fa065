"""A CUDA device that computes on the host, so that the package's CUDA branches run where there is no GPU.

`scripts/pretend-gpu COMMAND` gives it to every Python process of a command. docs/gpu.md says what it can show.
"""

import os

IS_ON = "PRETEND_GPUS" in os.environ
