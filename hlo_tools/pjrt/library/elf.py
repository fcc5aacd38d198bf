"""A small ELF linker: from one object file to a shared library, with no C toolchain.

It has no GOT and no PLT, so code must reach another library through a pointer in its data, which the dynamic loader
fills in. The library has three segments: tables and constants, code, and data. None is both writable and executable.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hlo_tools.errors import InternalError, UnsupportedError
from hlo_tools.ir.sizes import round_up

_FILE_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")  # the place, the kind, the symbol and the addend
_DYNAMIC = struct.Struct("<qQ")

_X86_64, _AARCH64 = 62, 183
_SHARED_LIBRARY = 3
_PROGBITS, _SYMTAB, _STRTAB, _RELA, _HASH, _DYNAMIC_TABLE, _NOBITS, _DYNSYM = 1, 2, 3, 4, 5, 6, 8, 11  # of sections
_WRITE, _ALLOC, _EXECUTE = 1, 2, 4  # the flags of a section
_LOAD, _DYNAMIC_SEGMENT, _STACK = 1, 2, 0x6474E551
_PERMISSIONS = {_ALLOC: 0b100, _ALLOC | _EXECUTE: 0b101, _ALLOC | _WRITE: 0b110}  # of the segment, for such flags
_GLOBAL_FUNCTION = 0x12
_NEEDED, _FLAGS, _NEVER_UNLOAD = 1, 0x6FFFFFFB, 8
_PAGE = 1 << 16  # the largest that AArch64 has

_POINTER_KINDS = {_X86_64: 1, _AARCH64: 257}  # the relocation for the address of a symbol, as 64 bits


def _page_immediate(target: int, place: int) -> int:
    pages = (target >> 12) - (place >> 12)
    return (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5


# For the other kinds of relocation: the bits to set in a 32-bit word, from the address of the target and its own.
_FIELDS: dict[tuple[int, int], Callable[[int, int], int]] = {
    (_X86_64, 2): lambda target, place: (target - place) & 0xFFFFFFFF,  # an address, relative to the instruction
    (_X86_64, 4): lambda target, place: (target - place) & 0xFFFFFFFF,  # call
    (_AARCH64, 275): _page_immediate,  # adrp
    (_AARCH64, 277): lambda target, place: (target & 0xFFF) << 10,  # add
    (_AARCH64, 286): lambda target, place: (target & 0xFF8) << 7,  # ldr or str, of 64 bits
    (_AARCH64, 283): lambda target, place: (target - place) >> 2 & 0x3FFFFFF,  # bl
}


class _Section(NamedTuple):
    name: str
    type: int
    flags: int
    content: bytearray
    link: int = 0  # the number of a section that this one refers to
    info: int = 0
    entry_size: int = 0


class _Symbol(NamedTuple):
    name: str
    is_exported: bool
    section: int  # 0 if another library defines it
    offset: int


class _Relocation(NamedTuple):
    section: int
    offset: int
    kind: int
    symbol: _Symbol
    addend: int


class _ObjectFile:
    def __init__(self, code: bytes) -> None:
        self.identity, _, self.machine, _, _, _, start, _, _, _, _, _, count, _ = _FILE_HEADER.unpack_from(code)
        if not self.identity.startswith(b"\x7fELF\x02\x01") or self.machine not in _POINTER_KINDS:
            raise UnsupportedError("a shared library can be written only for Linux, on x86-64 or AArch64")
        self.sections = [
            _Section("", type, flags, bytearray(size if type == _NOBITS else code[at : at + size]), link, info)
            for _, type, flags, _, at, size, link, info, _, _ in _SECTION.iter_unpack(code[start:][: count * 64])
        ]
        (table,) = (section for section in self.sections if section.type == _SYMTAB)
        names = self.sections[table.link].content
        self.symbols = [
            _Symbol(names[name : names.index(0, name)].decode(), info == _GLOBAL_FUNCTION, section, offset)
            for name, info, _, section, offset, _ in _SYMBOL.iter_unpack(table.content)
        ]

    def is_loaded(self, number: int) -> bool:
        return self.sections[number].type in (_PROGBITS, _NOBITS) and bool(self.sections[number].flags & _ALLOC)

    def relocations(self) -> Iterator[_Relocation]:
        for section in self.sections:
            if section.type == _RELA and self.is_loaded(section.info):
                for offset, kind, symbol, addend in _RELOCATION.iter_unpack(section.content):
                    yield _Relocation(section.info, offset, kind, self.symbols[symbol], addend)


def shared_library(code: bytes, needed: Sequence[str]) -> bytes:
    """It exports the object's global functions, and is never unloaded. `needed` names the libraries that it uses."""
    return _Linker(_ObjectFile(code), needed).link()


class _Linker:
    """A section's address is also its offset in the file."""

    _STRINGS, _SYMBOLS, _BUCKETS, _POINTERS, _CONSTANTS, _CODE, _DATA, _TABLE = range(1, 9)  # the output's sections

    def __init__(self, source: _ObjectFile, needed: Sequence[str]) -> None:
        self._source, self._needed = source, needed
        self._imports = [x for x in source.relocations() if not x.symbol.section]
        self._symbols = [x for x in source.symbols if x.name and (x.is_exported or not x.section)]
        count = len(self._symbols) + 1
        self._sections = [
            _Section("", 0, 0, bytearray()),
            _Section(".dynstr", _STRTAB, _ALLOC, bytearray()),
            _Section(".dynsym", _DYNSYM, _ALLOC, bytearray(24 * count), self._STRINGS, 1, 24),
            _Section(".hash", _HASH, _ALLOC, _one_bucket(count), self._SYMBOLS, 0, 4),
            _Section(".rela.dyn", _RELA, _ALLOC, bytearray(24 * len(self._imports)), self._SYMBOLS, 0, 24),
            _Section(".rodata", _PROGBITS, _ALLOC, bytearray()),
            _Section(".text", _PROGBITS, _ALLOC | _EXECUTE, bytearray()),
            _Section(".data", _PROGBITS, _ALLOC | _WRITE, bytearray()),
            _Section(".dynamic", _DYNAMIC_TABLE, _ALLOC | _WRITE, bytearray(), self._STRINGS, 0, 16),
        ]
        names = dict.fromkeys([*(x.name for x in self._sections), *(x.name for x in self._symbols), *needed])
        self._names = {name: self._append(self._STRINGS, f"{name}\0".encode(), alignment=1)[1] for name in names}
        self._places = {n: self._merge(x) for n, x in enumerate(source.sections) if source.is_loaded(n)}
        self._addresses = self._lay_out()

    def link(self) -> bytes:
        for relocation in self._source.relocations():
            if relocation.symbol.section:
                self._relocate(relocation)
        self._sections[self._SYMBOLS].content[24:] = b"".join(map(self._symbol_entry, self._symbols))
        self._sections[self._POINTERS].content[:] = b"".join(map(self._import_entry, self._imports))
        self._sections[self._TABLE].content[:] = b"".join(_DYNAMIC.pack(*x) for x in self._dynamic_entries())
        return self._image()

    def _append(self, number: int, content: bytes | bytearray, alignment: int = 64) -> tuple[int, int]:
        """Gives the section and the offset in it."""
        whole = self._sections[number].content
        offset = round_up(len(whole), alignment)
        whole[:] = whole.ljust(offset, b"\0") + content
        return number, offset

    def _merge(self, section: _Section) -> tuple[int, int]:
        number = self._DATA if section.flags & _WRITE else self._CODE if section.flags & _EXECUTE else self._CONSTANTS
        return self._append(number, section.content)

    def _lay_out(self) -> list[int]:
        """Each segment starts a page. The size of the last section does not matter."""
        addresses, end, flags = [0], _FILE_HEADER.size + (len(_PERMISSIONS) + 2) * _SEGMENT.size, _ALLOC
        for section in self._sections[1:]:
            addresses.append(round_up(end, 64 if section.flags == flags else _PAGE))
            end, flags = addresses[-1] + len(section.content), section.flags
        return addresses

    def _address(self, section: int, offset: int) -> int:
        """Of a place in the object file."""
        number, start = self._places[section]
        return self._addresses[number] + start + offset

    def _relocate(self, x: _Relocation) -> None:
        if not (field := _FIELDS.get((self._source.machine, x.kind))):
            raise InternalError(f"the linker does not know relocations of kind {x.kind}")
        number, start = self._places[x.section]
        bits = field(self._address(x.symbol.section, x.symbol.offset) + x.addend, self._address(x.section, x.offset))
        (word,) = struct.unpack_from("<I", self._sections[number].content, start + x.offset)
        struct.pack_into("<I", self._sections[number].content, start + x.offset, word | bits)

    def _symbol_entry(self, x: _Symbol) -> bytes:
        section, address = (self._CODE, self._address(x.section, x.offset)) if x.section else (0, 0)
        return _SYMBOL.pack(self._names[x.name], _GLOBAL_FUNCTION, 0, section, address, 0)

    def _import_entry(self, x: _Relocation) -> bytes:
        if x.kind != _POINTER_KINDS[self._source.machine] or self._places[x.section][0] != self._DATA:
            raise InternalError(f"{x.symbol.name} is from another library, so it must be reached through a pointer")
        return _RELOCATION.pack(self._address(x.section, x.offset), x.kind, self._symbols.index(x.symbol) + 1, x.addend)

    def _dynamic_entries(self) -> Iterator[tuple[int, int]]:
        """What tells the dynamic loader where the tables are."""
        yield from ((_NEEDED, self._names[name]) for name in self._needed)
        addresses = {4: self._BUCKETS, 5: self._STRINGS, 6: self._SYMBOLS, 7: self._POINTERS}
        yield from ((tag, self._addresses[number]) for tag, number in addresses.items())
        sizes = {8: self._POINTERS, 10: self._STRINGS}
        yield from ((tag, len(self._sections[number].content)) for tag, number in sizes.items())
        yield from ((9, _RELOCATION.size), (11, _SYMBOL.size), (_FLAGS, _NEVER_UNLOAD), (0, 0))

    def _segments(self) -> Iterator[bytes]:
        def segment(type: int, flags: int, start: int, last: int, alignment: int) -> bytes:
            size = self._addresses[last] + len(self._sections[last].content) - start
            return _SEGMENT.pack(type, _PERMISSIONS[flags], start, start, start, size, size, alignment)

        for flags in _PERMISSIONS:
            numbers = [n for n, section in enumerate(self._sections) if section.flags == flags]
            yield segment(_LOAD, flags, self._addresses[numbers[0]] // _PAGE * _PAGE, numbers[-1], _PAGE)
        yield segment(_DYNAMIC_SEGMENT, _ALLOC | _WRITE, self._addresses[self._TABLE], self._TABLE, 8)
        yield segment(_STACK, _ALLOC | _WRITE, 0, 0, 16)  # without this, loading would make the stack executable

    def _image(self) -> bytes:
        image, segments, headers = bytearray(), list(self._segments()), []
        for address, (name, type, flags, content, link, info, size) in zip(
            self._addresses, self._sections, strict=True
        ):
            image = image.ljust(address, b"\0") + content
            place = address, address, len(content)
            headers.append(_SECTION.pack(self._names[name], type, flags, *place, link, info, 8 * bool(type), size))
        start = self._source.identity, _SHARED_LIBRARY, self._source.machine, 1, 0, _FILE_HEADER.size, len(image), 0
        sizes = _FILE_HEADER.size, _SEGMENT.size, len(segments), _SECTION.size, len(headers), self._STRINGS
        front = _FILE_HEADER.pack(*start, *sizes) + b"".join(segments)
        return front + image[len(front) :] + b"".join(headers)


def _one_bucket(symbols: int) -> bytearray:
    """A hash table whose one chain leads from the last symbol down to the first."""
    return bytearray(struct.pack(f"<{symbols + 3}I", 1, symbols, symbols - 1, 0, *range(symbols - 1)))
