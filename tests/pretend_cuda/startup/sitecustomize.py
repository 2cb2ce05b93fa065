"""Python runs this at start-up when scripts/pretend-gpu has put its folder on the path."""

from tests.pretend_cuda import library  # noqa: F401 (it must load before torch does)

# isort: split
from tests.pretend_cuda import compiler, cuda_api, kernels

kernels.install()
cuda_api.install()
compiler.install()
