"""Makes the compiler check what Python believes about a library's structs and constants."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping


class Launch(ctypes.Structure):
    """The struct of that name in `bindings.cuh`."""

    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("args", ctypes.c_void_p),
        ("device", ctypes.c_int32),
        ("blocks", ctypes.c_int32),
        ("threads", ctypes.c_int32),
        ("shared_bytes", ctypes.c_int32),
        ("pdl", ctypes.c_bool),
    )


def assertions(mirrors: Mapping[str, type[ctypes.Structure]], constants: Mapping[str, int]) -> str:
    """C++ that compiles only if both languages agree."""
    lines = [_assertion(term, int(value)) for term, value in constants.items()]
    for struct, mirror in mirrors.items():
        lines += _layout_assertions(struct, mirror)
    launch = _layout_assertions("mnnvl::bindings::Launch", Launch)
    return "\n".join([*lines, "#ifdef MNNVL_HAS_BINDINGS", *launch, "#endif\n"])


def _assertion(term: str, value: int) -> str:
    return (
        f'static_assert(static_cast<long long>({term}) == {value}, "{term} is {value} in Python");'
    )


def _layout_assertions(struct: str, mirror: type[ctypes.Structure]) -> Iterator[str]:
    yield _assertion(f"sizeof({struct})", ctypes.sizeof(mirror))
    for name in _member_names(mirror):
        member = getattr(mirror, name)
        yield _assertion(f"offsetof({struct}, {name})", member.offset)
        yield _assertion(f"sizeof({struct}::{name})", member.size)


def _member_names(mirror: type[ctypes.Structure | ctypes.Union]) -> Iterator[str]:
    """As C++ has them: an anonymous union has no name, and its members are its parent's."""
    for name, kind, *_ in mirror._fields_:
        if name in getattr(mirror, "_anonymous_", ()):
            assert issubclass(kind, ctypes.Structure | ctypes.Union)
            yield from _member_names(kind)
        else:
            yield name
