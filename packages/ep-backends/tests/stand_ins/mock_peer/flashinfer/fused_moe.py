import enum

QuantFormat = enum.Enum("QuantFormat", "BF16 FP16 FP8PerTensor DeepSeekFp8 MXFP8 NVFP4 MXFP4")
