"""The one launcher, for every library that includes `<mnnvl/bindings.cuh>`."""

from __future__ import annotations

import ctypes

import torch

from ..devices import current_stream_handle, resolve_device
from ._library import KernelLibrary, registered_kernels
from ._mirrors import Launch


class LoadedKernels:
    """A library whose kernels are all loaded on `device`, so that no launch waits for a load.

    `max_shared_bytes` is the most dynamic shared memory that a launch will ask for.
    """

    def __init__(
        self, library: KernelLibrary, device: torch.device, *, max_shared_bytes: int = 0
    ) -> None:
        device = resolve_device(device)
        module = library.load(device)
        self._device_index = device.index
        self._registered = registered_kernels(module)
        self._launch = module.launch
        self.name = library.name
        module.load_kernels(device.index, max_shared_bytes)

    def bind(
        self,
        kernel: str,
        args: ctypes.Structure,
        blocks: int,
        threads: int,
        shared_bytes: int = 0,
        pdl: bool = False,
    ) -> BoundKernel:
        """The kernel that is registered by this name. `args` mirrors its one parameter."""
        launch = self._describe(kernel, args, blocks, threads, shared_bytes, pdl)
        return BoundKernel(self, f"{self.name}.{kernel}", launch, args)

    def launch(
        self,
        kernel: str,
        args: ctypes.Structure,
        blocks: int,
        threads: int,
        shared_bytes: int = 0,
        pdl: bool = False,
    ) -> None:
        """Launch once, on the current stream. For many launches `bind` is cheaper."""
        launch = self._describe(kernel, args, blocks, threads, shared_bytes, pdl)
        self._launch(ctypes.addressof(launch), current_stream_handle(self._device_index))

    def _describe(self, kernel: str, args: ctypes.Structure, *grid: int) -> Launch:
        if kernel not in self._registered:
            raise ValueError(f"{self.name} has no kernel named {kernel}")
        address, args_bytes = self._registered[kernel]
        if ctypes.sizeof(args) != args_bytes:
            raise TypeError(
                f"{self.name}.{kernel} takes {args_bytes} bytes of arguments, but "
                f"{type(args).__name__} has {ctypes.sizeof(args)}"
            )
        return Launch(address, ctypes.addressof(args), self._device_index, *grid)


class BoundKernel:
    """A kernel with its grid. Calling it launches on the current stream.

    A call copies whatever `args` and `launch` (`blocks`, `threads`, `shared_bytes`, `pdl`) hold
    then, so both may be changed in place between calls.
    """

    def __init__(
        self, kernels: LoadedKernels, name: str, launch: Launch, args: ctypes.Structure
    ) -> None:
        self.name = name
        self.launch = launch
        self._args = args  # `launch` holds only its address.
        self._function = kernels._launch
        self._address = ctypes.addressof(launch)
        self._device_index = kernels._device_index

    def __call__(self) -> None:
        self._function(self._address, current_stream_handle(self._device_index))
