"""The one launcher, for every library that includes `<mnnvl/bindings.cuh>`."""

from __future__ import annotations

import ctypes

import torch

from ._library import KernelLibrary, registered_kernels
from ._mirrors import Launch


class LoadedKernels:
    """A library whose kernels are all loaded on `device`, so that no launch waits for a load.

    `max_shared_bytes` is the most dynamic shared memory that a launch will ask for.
    """

    def __init__(
        self, library: KernelLibrary, device: torch.device, *, max_shared_bytes: int = 0
    ) -> None:
        module = library.load(device)
        # Passing a tensor is what makes a launch follow torch's device and stream.
        with torch.inference_mode(False):
            self._anchor = torch.empty(1, device=device)
        self._registered = registered_kernels(module)
        self._launch = module.launch
        self.name = library.name
        module.load_kernels(self._anchor, max_shared_bytes)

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
        if kernel not in self._registered:
            raise ValueError(f"{self.name} has no kernel named {kernel}")
        address, args_bytes = self._registered[kernel]
        if ctypes.sizeof(args) != args_bytes:
            raise TypeError(
                f"{self.name}.{kernel} takes {args_bytes} bytes of arguments, but "
                f"{type(args).__name__} has {ctypes.sizeof(args)}"
            )
        launch = Launch(address, ctypes.addressof(args), blocks, threads, shared_bytes, pdl)
        return BoundKernel(self, f"{self.name}.{kernel}", launch, args)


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
        self._arguments = kernels._anchor, ctypes.addressof(launch)

    def __call__(self) -> None:
        self._function(*self._arguments)
