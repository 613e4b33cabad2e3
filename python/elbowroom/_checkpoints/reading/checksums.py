"""Checks a zip file's CRCs, which torch.load never does."""

import gc
import mmap
import os
import struct
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # The signature, and the lengths of the name and of the extra field.
_MOST_THREADS = 16
_BYTES_PER_THREAD = 4 << 20
_CHUNK = 256 << 10


def has_checksums(archive: zipfile.ZipFile) -> bool:
    """False for a file that was written after `set_crc32_options(False)`, in which every CRC is 0."""
    return any(record.CRC for record in archive.infolist())


def verify(archive: zipfile.ZipFile, file: BinaryIO) -> None:
    """Raises `BadZipFile` for a record that does not match its CRC."""
    stored = []
    for record in archive.infolist():
        if record.compress_type == zipfile.ZIP_STORED:
            stored.append(record)
            continue
        with archive.open(record) as unpacked:  # zipfile compares the CRC at the record's end.
            while unpacked.read(_CHUNK):
                pass
    stored.sort(key=lambda record: -record.file_size)
    threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS, sum(it.file_size for it in stored) // _BYTES_PER_THREAD)
    with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
        if threads > 1:
            _verify_in_parallel(mapping, stored, threads)
        else:
            _verify_each(mapping, stored)


def _verify_in_parallel(mapping: mmap.mmap, records: list[zipfile.ZipInfo], threads: int) -> None:
    """Checks on several threads. The collector is paused, or it could run the program's finalizers on them."""
    shares = [records[start :: 4 * threads] for start in range(4 * threads)]
    pool, collects = ThreadPoolExecutor(threads, "elbowroom-crc"), gc.isenabled()
    try:
        gc.disable()
        list(pool.map(lambda share: _verify_each(mapping, share), shares))
    finally:
        try:
            pool.shutdown(cancel_futures=True)
        finally:
            if collects:
                gc.enable()


def _verify_each(mapping: mmap.mmap, records: list[zipfile.ZipInfo]) -> None:
    for record in records:
        signature, *lengths = _LOCAL_HEADER.unpack_from(mapping, record.header_offset)
        start = record.header_offset + _LOCAL_HEADER.size + sum(lengths)
        if signature != b"PK\3\4" or zlib.crc32(memoryview(mapping)[start : start + record.file_size]) != record.CRC:
            raise zipfile.BadZipFile(f"the checksum of {record.filename} is wrong")
