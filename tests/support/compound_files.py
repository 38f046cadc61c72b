"""Writes an OLE compound file (MS-CFB), because no maintained library can create one."""

import struct

_SECTOR_BYTES = 512
_MINI_SECTOR_BYTES = 64
_MINI_STREAM_CUTOFF = 4096
_FREE = -1
_END_OF_CHAIN = -2
_FAT_SECTOR = -3


class _Allocator:
    def __init__(self, sector_bytes):
        self.sector_bytes = sector_bytes
        self.data = b""
        self.table = []

    def add_stream(self, data):
        """Store `data`, and return its first sector."""
        first_sector = len(self.table)
        sector_count = -(-len(data) // self.sector_bytes)
        if not sector_count:
            return _END_OF_CHAIN
        self.data += data.ljust(sector_count * self.sector_bytes, b"\0")
        self.table += [*range(first_sector + 1, first_sector + sector_count), _END_OF_CHAIN]
        return first_sector

    def pack_table(self):
        table = self.table + [_FREE] * (-len(self.table) % (_SECTOR_BYTES // 4))
        return struct.pack(f"<{len(table)}i", *table)


def build_compound_file(tree):
    """Return a file of under 60 kB. In `tree`, bytes are a stream and a dict is a storage."""
    sectors = _Allocator(_SECTOR_BYTES)
    mini_sectors = _Allocator(_MINI_SECTOR_BYTES)
    entries = [b""]

    def add_children(storage):
        sibling = _FREE
        for name, child in storage.items():
            if isinstance(child, dict):
                entry = _pack_entry(name, 1, sibling, add_children(child), 0, 0)
            else:
                allocator = mini_sectors if len(child) < _MINI_STREAM_CUTOFF else sectors
                entry = _pack_entry(name, 2, sibling, _FREE, allocator.add_stream(child), len(child))
            sibling = len(entries)
            entries.append(entry)
        return sibling

    first_child = add_children(tree)
    mini_stream = sectors.add_stream(mini_sectors.data)
    entries[0] = _pack_entry("Root Entry", 5, _FREE, first_child, mini_stream, len(mini_sectors.data))
    directory_start = sectors.add_stream(b"".join(entries))
    mini_table = mini_sectors.pack_table()
    mini_table_start = sectors.add_stream(mini_table)
    table_start = len(sectors.table)
    sectors.table.append(_FAT_SECTOR)
    header = bytes.fromhex("d0cf11e0a1b11ae1") + struct.pack("<16x5H6x", 0x3E, 3, 0xFFFE, 9, 6)
    header += struct.pack("<5i", 0, 1, directory_start, 0, _MINI_STREAM_CUTOFF)
    header += struct.pack("<5i", mini_table_start, len(mini_table) // _SECTOR_BYTES, _END_OF_CHAIN, 0, table_start)
    return header.ljust(_SECTOR_BYTES, b"\xff") + sectors.data + sectors.pack_table()


def _pack_entry(name, entry_type, sibling, child, first_sector, size):
    encoded_name = f"{name}\0".encode("utf-16-le")
    fields = len(encoded_name), entry_type, 1, _FREE, sibling, child, first_sector, size
    return struct.pack("<64sHBBiii36xiQ", encoded_name, *fields)
