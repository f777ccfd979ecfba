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


_SPELLINGS = {
    Kind.BOOL: {"bool": ("bool", 1)},
    Kind.INTEGER: {
        f"{sign}int{bits}": (f"{sign}int{bits}_t", bits // 8)
        for sign in ("u", "")
        for bits in (8, 16, 32, 64)
    },
    Kind.FLOATING: {
        **{
            f"float8_{form}": (f"c10::Float8_{form}", 1)
            for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
        },
        "float16": ("c10::Half", 2),
        "bfloat16": ("c10::BFloat16", 2),
        "float32": ("float", 4),
        "float64": ("double", 8),
    },
    Kind.COMPLEX: {
        "complex32": ("c10::complex<c10::Half>", 4),
        "complex64": ("c10::complex<float>", 8),
        "complex128": ("c10::complex<double>", 16),
    },
}

DTYPES = {
    name: DType(name, kind, cpp, itemsize)
    for kind, spellings in _SPELLINGS.items()
    for name, (cpp, itemsize) in spellings.items()
}
DTYPES["bcomplex32"] = DType(
    "bcomplex32", Kind.COMPLEX, "c10::complex<c10::BFloat16>", 4, condition="torch >= 2.14"
)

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
