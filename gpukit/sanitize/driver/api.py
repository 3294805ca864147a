"""The whole driver API."""

from collections.abc import Sequence

from gpukit.sanitize.driver.contexts import ContextCalls
from gpukit.sanitize.driver.graphs import GraphCalls
from gpukit.sanitize.driver.status import CudaStatus
from gpukit.sanitize.driver.tensor_maps import TensorMapCalls


class CudaDriver(ContextCalls, GraphCalls, TensorMapCalls):
    def call(self, name: str, arguments: Sequence[int]) -> CudaStatus:
        status = super().call(name, arguments)
        if status == CudaStatus.INVALID_CONFIGURATION and not name.startswith("cuda"):
            return CudaStatus.INVALID_VALUE
        return status
