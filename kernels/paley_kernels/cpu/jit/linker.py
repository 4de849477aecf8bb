"""Puts a kernel's object file into memory, ready to run.

LLVM takes 40 MB as soon as it is imported. A kernel for x86 Linux refers only to its own constants and to the C
library, so it is linked here, and a start with every kernel cached never imports LLVM.
"""

import ctypes
import functools
import mmap
import os
import struct
from typing import Any, NamedTuple

from paley_kernels.arithmetic import round_up

# ELF, with the names of its specification.
X86_64_OBJECT = struct.pack("<4sBB", b"\x7fELF", 2, 1), struct.pack("<HH", 1, 62)  # at bytes 0 and 16
SHT_PROGBITS, SHT_SYMTAB, SHT_RELA = 1, 2, 4
SHF_WRITE, SHF_ALLOC = 1, 2
SHN_UNDEF = 0
R_X86_64_PC32, R_X86_64_PLT32 = 2, 4  # both are a distance in 32 bits
JUMP = b"\xff\x25\0\0\0\0"  # to the address that follows: the C library may lie further away than a call reaches


class ExecutionRefused(RuntimeError):
    """By a hardened host, such as with systemd's MemoryDenyWriteExecute or SELinux's deny_execmem."""


class Linked(NamedTuple):
    address: int  # of the function `kernel`
    owner: object  # of the code


class _Section(NamedTuple):
    type: int
    flags: int
    contents: bytes
    link: int
    info: int
    alignment: int


def link(code: bytes, name: str) -> Linked:
    """`name` must be new to this process."""
    if (code[:6], code[16:20]) == X86_64_OBJECT and (laid_out := lay_out(code)):
        return _executable(*laid_out)
    import llvmlite.binding as llvm

    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol("kernel")
    library = builder.link(_llvm_linker(), name)
    return Linked(library["kernel"], library)


def lay_out(code: bytes) -> tuple[bytearray, int] | None:
    """An image that runs from any page, and where `kernel` is in it. None if the file needs a real linker."""
    sections, image, starts = _sections(code), bytearray(), {}
    for number, section in enumerate(sections):
        if section.flags & SHF_ALLOC:
            if section.type != SHT_PROGBITS or section.flags & SHF_WRITE:
                return None
            starts[number] = round_up(len(image), section.alignment or 1)
            image = image.ljust(starts[number], b"\0") + section.contents

    (table,) = (section for section in sections if section.type == SHT_SYMTAB)
    names, places = [], []
    for at, home, value in struct.iter_unpack("<I2xHQ8x", table.contents):
        names.append(sections[table.link].contents[at:].partition(b"\0")[0].decode())
        if home == SHN_UNDEF and names[-1]:
            places.append(len(image))
            image += JUMP + struct.pack("<Q", ctypes.cast(ctypes.CDLL(None)[names[-1]], ctypes.c_void_p).value)
        else:
            places.append(starts.get(home, 0) + value)

    for section in sections:
        if section.type == SHT_RELA and section.info in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", section.contents):
                if kind not in (R_X86_64_PC32, R_X86_64_PLT32):
                    return None
                place = starts[section.info] + offset
                struct.pack_into("<i", image, place, places[symbol] + addend - place)
    return image, places[names.index("kernel")]


def _sections(code: bytes) -> list[_Section]:
    first, size, count = struct.unpack_from("<40xQ10xHH", code)
    headers = (struct.unpack_from("<4xIQ8xQQIIQ", code, first + size * number) for number in range(count))
    return [_Section(type, flags, code[at : at + length], *rest) for type, flags, at, length, *rest in headers]


def _executable(image: bytearray, entry: int) -> Linked:
    memory = mmap.mmap(-1, len(image), flags=mmap.MAP_PRIVATE)
    memory[:] = image
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    protect = ctypes.CDLL(None, use_errno=True).mprotect
    if protect(ctypes.c_void_p(address), ctypes.c_size_t(len(image)), mmap.PROT_READ | mmap.PROT_EXEC):
        cause = os.strerror(ctypes.get_errno())
        raise ExecutionRefused(f"the system does not let this process run code that it compiles (mprotect: {cause})")
    return Linked(address + entry, memory)


@functools.cache
def _llvm_linker() -> Any:
    import llvmlite.binding as llvm

    _executable(bytearray(1), 0)  # where that is refused, LLVM would abort the process
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)
