"""Graphs. A node is added after those that it depends on, so nodes run in the order in which they were added."""

import struct
from collections.abc import Callable
from ctypes import c_int
from typing import NamedTuple

import numpy as np

from gpukit.sanitize.driver.copies import CopyCalls
from gpukit.sanitize.driver.launches import LaunchCalls, geometry_of
from gpukit.sanitize.driver.pointers import read_bytes, read_list, store
from gpukit.sanitize.driver.state import DriverState
from gpukit.sanitize.driver.status import CudaStatus, demand
from gpukit.sanitize.driver.streams import CudaGraph, CudaStream

Queueing = Callable[[int], None]  # puts a node's work on this stream

_KERNEL_NODE = struct.Struct("<Q7I4xQQ")  # the function, the geometry, the arguments and `extra`
_MEMSET_NODE = struct.Struct("<QQIIQQ")  # the address, the pitch, the value, its size, the width and the height


class _GraphNode(NamedTuple):
    position: int  # in its graph, and in each copy of that


class GraphCalls(CopyCalls, LaunchCalls):
    def cuStreamBeginCapture(self, stream: int, mode: int = 0) -> None:
        self._stream(stream)
        demand(stream not in self.captures, CudaStatus.ILLEGAL_STATE)
        self.captures[stream] = CudaGraph()

    def cuStreamIsCapturing(self, stream: int, out: int) -> None:
        self._stream(stream)
        store(out, stream in self.captures, c_int)

    def cuStreamEndCapture(self, stream: int, out: int) -> None:
        demand(stream in self.captures, CudaStatus.ILLEGAL_STATE)
        graph = self.captures[stream]
        self.captures = {other: capture for other, capture in self.captures.items() if capture is not graph}
        self._create(out, graph)

    def cuGraphCreate(self, out: int, flags: int) -> None:
        self._create(out, CudaGraph(), in_context=False)

    def cuGraphClone(self, out: int, graph: int, *options: int) -> None:
        self._create(out, CudaGraph([*self._find(graph, CudaGraph).work]), in_context=False)

    def cuGraphLaunch(self, graph: int, stream: int) -> None:
        for work in self._find(graph, CudaGraph).work:
            self._enqueue(stream, work)

    def cuGraphGetNodes(self, graph: int, nodes: int, count_at: int) -> None:
        """With no array for them, it only counts them."""
        count = len(self._find(graph, CudaGraph).work)
        if nodes:
            count = min(count, *read_list(count_at, 1))
            for position in range(count):
                self._create(nodes + 8 * position, _GraphNode(position), in_context=False)
        store(count_at, count)

    def cuGraphDestroy(self, graph: int) -> None:
        self._destroy(graph, CudaGraph)

    cuGraphInstantiate = cuGraphInstantiateWithFlags = cuGraphClone
    cuGraphExecDestroy = cuGraphDestroy
    cuGraphUpload = cuThreadExchangeStreamCaptureMode = DriverState._ignore

    # Nodes

    def _captured(self, queue: Queueing) -> CudaGraph:
        """So a node is checked, and its arguments are read, just as on a stream."""
        stream = self._register(CudaStream(), in_context=False)
        graph = self.captures[stream] = CudaGraph()
        try:
            queue(stream)
        finally:
            del self.captures[stream]
            self._destroy(stream, CudaStream)
        return graph

    def _add_node(self, out: int, graph: int, queue: Queueing) -> None:
        work = self._find(graph, CudaGraph).work
        node = self._captured(queue)
        self._create(out, _GraphNode(len(work)), in_context=False)
        work.append(node.run)

    def _replace_node(self, graph: int, node: int, queue: Queueing) -> None:
        work = self._find(graph, CudaGraph).work
        position = self._find(node, _GraphNode).position
        demand(position < len(work))
        work[position] = self._captured(queue).run

    def _kernel(self, handle: int) -> int:
        """The runtime has handles of its own."""
        return handle

    def _kernel_node(self, parameters: int) -> Queueing:
        function, *shape, values, extra = _KERNEL_NODE.unpack(read_bytes(parameters, _KERNEL_NODE.size))
        handle = self._kernel(function or read_list(parameters + _KERNEL_NODE.size, 1)[0])  # a CUkernel may follow
        return lambda stream: self._launch(handle, geometry_of(*shape), stream, values, extra)

    def cuGraphAddKernelNode(self, out: int, graph: int, after: int, count: int, parameters: int) -> None:
        self._add_node(out, graph, self._kernel_node(parameters))

    def cuGraphExecKernelNodeSetParams(self, graph: int, node: int, parameters: int) -> None:
        self._replace_node(graph, node, self._kernel_node(parameters))

    def cuGraphAddMemcpyNode(self, out: int, graph: int, after: int, count: int, copy: int, context: int) -> None:
        self._add_node(out, graph, lambda stream: self.cuMemcpy3D(copy, stream))

    def cuGraphExecMemcpyNodeSetParams(self, graph: int, node: int, copy: int, context: int) -> None:
        self._replace_node(graph, node, lambda stream: self.cuMemcpy3D(copy, stream))

    def cuGraphAddMemsetNode(self, out: int, graph: int, after: int, count: int, fill: int, context: int = 0) -> None:
        address, pitch, value, size, width, height = _MEMSET_NODE.unpack(read_bytes(fill, _MEMSET_NODE.size))
        demand(size in (1, 2, 4))
        item = np.uint32(value).astype(f"u{size}")
        self._add_node(out, graph, lambda stream: self._fill(address, item, width, stream, height, pitch))

    def cuGraphAddHostNode(self, out: int, graph: int, after: int, count: int, parameters: int) -> None:
        self._add_node(out, graph, lambda stream: self.cuLaunchHostFunc(stream, *read_list(parameters, 2)))

    def cuGraphAddEmptyNode(self, out: int, graph: int, after: int, count: int) -> None:
        self._add_node(out, graph, self._ignore)
