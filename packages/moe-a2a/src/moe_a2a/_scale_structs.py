"""How kernels are told about scales: two structs of `one_sided/csrc/args.cuh`."""

from ctypes import Structure, c_float, c_int32, c_void_p

FORMATS = (None, "block_fp8", "mxfp8", "mxfp4", "nvfp4", "block_fp8_pow2", "ue8m0")


class ScaleMatrix(Structure):
    _fields_ = (("layout", c_int32), ("row_bytes", c_int32), ("padded_rows", c_int32))


class Quantizer(Structure):
    _fields_ = (
        ("format", c_int32),
        ("scales", ScaleMatrix),
        ("global_scale_tensor", c_void_p),
        ("global_scale_value", c_float),
    )
