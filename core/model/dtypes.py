"""Every element type that a checkpoint can hold."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class DType:
    code: str  # as safetensors spells it
    name: str  # as the nodes spell it
    bits: int
    torch_name: str
    is_real: bool = False  # holds weights that arithmetic can read
    is_rare: bool = False  # unknown to the oldest safetensors library that ComfyUI accepts

    @property
    def torch_dtype(self) -> torch.dtype | None:
        """The torch dtype, or None where this version of torch lacks it."""
        return getattr(torch, self.torch_name, None)

    @property
    def carrier(self) -> torch.dtype:
        """The torch dtype of its chunks. A type that torch lacks, or of under 8 bits, travels as bytes."""
        return self.torch_dtype if self.torch_dtype is not None and self.bits >= 8 else torch.uint8

    def nbytes(self, numel: int) -> int:
        return numel * self.bits // 8


# In the order of the safetensors library, widest first, so that every tensor in a file is aligned.
DTYPES = (
    DType("U64", "uint64", 64, "uint64"),
    DType("I64", "int64", 64, "int64"),
    DType("F64", "fp64", 64, "float64", is_real=True),
    DType("C64", "complex64", 64, "complex64", is_rare=True),
    DType("F32", "fp32", 32, "float32", is_real=True),
    DType("U32", "uint32", 32, "uint32"),
    DType("I32", "int32", 32, "int32"),
    DType("BF16", "bf16", 16, "bfloat16", is_real=True),
    DType("F16", "fp16", 16, "float16", is_real=True),
    DType("U16", "uint16", 16, "uint16"),
    DType("I16", "int16", 16, "int16"),
    DType("F8_E5M2FNUZ", "fp8_e5m2fnuz", 8, "float8_e5m2fnuz", is_real=True, is_rare=True),
    DType("F8_E4M3FNUZ", "fp8_e4m3fnuz", 8, "float8_e4m3fnuz", is_real=True, is_rare=True),
    DType("F8_E8M0", "fp8_e8m0", 8, "float8_e8m0fnu", is_rare=True),
    DType("F8_E4M3", "fp8_e4m3fn", 8, "float8_e4m3fn", is_real=True),
    DType("F8_E5M2", "fp8_e5m2", 8, "float8_e5m2", is_real=True),
    DType("I8", "int8", 8, "int8"),
    DType("U8", "uint8", 8, "uint8"),
    DType("F6_E3M2", "fp6_e3m2", 6, "float6_e3m2", is_rare=True),
    DType("F6_E2M3", "fp6_e2m3", 6, "float6_e2m3", is_rare=True),
    DType("F4", "fp4", 4, "float4_e2m1fn_x2", is_rare=True),
    DType("BOOL", "bool", 8, "bool"),
)
BY_CODE = {dtype.code: dtype for dtype in DTYPES}
BY_NAME = {dtype.name: dtype for dtype in DTYPES}
BY_TORCH = {dtype.torch_dtype: dtype for dtype in DTYPES if dtype.torch_dtype is not None and dtype.bits >= 8}

FP32, BF16, FP16, E4M3, E5M2 = (BY_NAME[name] for name in ("fp32", "bf16", "fp16", "fp8_e4m3fn", "fp8_e5m2"))
INT8, UINT8 = BY_NAME["int8"], BY_NAME["uint8"]
