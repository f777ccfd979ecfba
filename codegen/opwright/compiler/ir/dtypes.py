"""The dtypes and devices that formula kernels exist for."""

from dataclasses import dataclass

from opwright.compiler.ir.expr import Kind


@dataclass(frozen=True, slots=True)
class DType:
    name: str
    kind: Kind
    cpp: str
    itemsize: int
    #: In a kernel's list, the toolchains that it is registered on. Empty for all.
    condition: str = ""

    def __str__(self) -> str:
        return f"{self.name} if {self.condition}" if self.condition else self.name


_ALL = (
    DType("bool", Kind.BOOL, "bool", 1),
    *(DType(f"uint{bits}", Kind.INTEGER, f"uint{bits}_t", bits // 8) for bits in (8, 16, 32, 64)),
    *(DType(f"int{bits}", Kind.INTEGER, f"int{bits}_t", bits // 8) for bits in (8, 16, 32, 64)),
    *(
        DType(f"float8_{form}", Kind.FLOATING, f"c10::Float8_{form}", 1)
        for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
    ),
    DType("float16", Kind.FLOATING, "c10::Half", 2),
    DType("bfloat16", Kind.FLOATING, "c10::BFloat16", 2),
    DType("float32", Kind.FLOATING, "float", 4),
    DType("float64", Kind.FLOATING, "double", 8),
    DType("complex32", Kind.COMPLEX, "c10::complex<c10::Half>", 4),
    DType("complex64", Kind.COMPLEX, "c10::complex<float>", 8),
    DType("complex128", Kind.COMPLEX, "c10::complex<double>", 16),
    DType("bcomplex32", Kind.COMPLEX, "c10::complex<c10::BFloat16>", 4, condition="torch >= 2.14"),
)
#: Those that a kernel may be compiled for, and that a `DataType` may name.
PLAIN_DTYPES = {each.name: each for each in _ALL}

#: A formula sees the values of a packed tensor, until link/rewrites/packing.py shows it the bytes.
FLOAT4, PACKED_FLOAT4 = "float4_e2m1fn", "float4_e2m1fn_x2"
DTYPES = {
    **PLAIN_DTYPES,
    FLOAT4: DType(FLOAT4, Kind.FLOATING, "math::Float4", 1),
    PACKED_FLOAT4: DType(PACKED_FLOAT4, Kind.INTEGER, "uint8_t", 1),
}

#: Names that stand for several dtypes, or for one under another of torch's names.
GROUPS = {
    "integer": ("uint8", "int8", "int16", "int32", "int64"),
    "floating": ("float16", "bfloat16", "float32", "float64"),
    "complex": ("complex64", "complex128"),
    "float8": tuple(name for name in DTYPES if name.startswith("float8")),
    "half": ("float16",),
    "float": ("float32",),
    "double": ("float64",),
    "short": ("int16",),
    "int": ("int32",),
    "long": ("int64",),
    "cfloat": ("complex64",),
    "cdouble": ("complex128",),
}

DEFAULT_DTYPES = tuple(DTYPES[name] for name in GROUPS["floating"])
DEVICES = ("cpu", "cuda")
