"""Finds the files to read, and tells by its first bytes what each is."""

import codecs
import contextlib
import gzip
import io
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

Kind = Literal["pickle", "json", "incident", "log"]
HEAD_BYTES = 4096
MAX_WHOLE_MIB = 256
_DUMP_KEYS = rb"(?:comm_lib_version|entries|nccl_comm_state|nccl_version|pg_config|pg_status)"
_JSON_DUMP = re.compile(rb'[^{]{0,200}\{\s*(?:"version"\s*:[^,]{1,20},\s*)?"' + _DUMP_KEYS + b'"')
_SAVED_INCIDENT = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{\s*"(?:rankwatch_incident|dump|incident)"')
_BINARY = (b"PK\x03\x04", b"\x7fELF", b"\x89PNG", b"\x93NUMPY")
_OTHER_PACKING = {b"BZh9": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}


class UnreadableError(Exception):
    pass


def files_in(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        if not path.is_dir():
            yield path
            continue
        for folder, folders, names in os.walk(path):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            files = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
            yield from (file for file in files if file.is_file())


@contextlib.contextmanager
def open_source(path: Path) -> Iterator[io.BufferedReader]:
    is_stdin = str(path) == "-"
    with open(sys.stdin.fileno() if is_stdin else path, "rb", closefd=not is_stdin) as raw:
        yield (
            io.BufferedReader(gzip.GzipFile(fileobj=raw)) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        )


def read_whole(source: io.BufferedReader) -> bytes:
    chunks = list(itertools.islice(iter(lambda: source.read(1 << 20), b""), MAX_WHOLE_MIB + 1))
    if len(chunks) > MAX_WHOLE_MIB:
        raise UnreadableError(f"it is larger than {MAX_WHOLE_MIB} MiB")
    return b"".join(chunks).removeprefix(codecs.BOM_UTF8)


def kind_of(source: io.BufferedReader) -> Kind:
    head = source.peek(HEAD_BYTES)[:HEAD_BYTES]
    if not head:
        raise UnreadableError("it is empty")
    if head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return "pickle"
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise UnreadableError("it is UTF-16; save it as UTF-8")
    if head.startswith(_BINARY):
        raise UnreadableError("it is neither a log nor a dump")
    for magic, packing in _OTHER_PACKING.items():
        if head.startswith(magic):
            raise UnreadableError(f"it is packed with {packing}; unpack it first")
    return (
        "incident" if _SAVED_INCIDENT.match(head) else "json" if _JSON_DUMP.match(head) else "log"
    )
