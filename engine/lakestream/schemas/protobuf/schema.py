"""Compiles a Protobuf schema from `.proto` text, or the base64 descriptor that some clients send.

protoc runs in a process of its own, since it aborts on some input. It can read one file, the
schema; what that imports is handed to it already compiled.
"""

import base64
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache, cached
from google.protobuf import message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from lakestream.api.units import KIB
from lakestream.schemas.errors import InvalidSchema, RegistryUnavailable, shorten
from lakestream.schemas.limits import MAX_COLUMN_DEPTH, MAX_SCHEMA_BYTES
from lakestream.schemas.protobuf import canonical, indexes, standard_files
from lakestream.schemas.protobuf.text import imports_in, names_in

if TYPE_CHECKING:  # Keeps Arrow's compute library out of a process that only registers schemas.
    from lakestream.schemas.columns.decoded import RawValues

_FILE = "lakestream-schema.proto"
_COMPILE_SECONDS = 60
_PROTOC = (
    "import os, sys; from grpc_tools._protoc_compiler import run_main;"
    "sys.exit(run_main([os.fsencode(argument) for argument in sys.argv]))"
)
_IMPORT = re.compile(r"""["']((?:google|confluent)/[a-z_/]+\.proto)["']""")


class ProtobufSchema:
    """A compiled file. Its `imports` are names and texts, each after those that it uses."""

    def __init__(self, definition: str, imports: Iterable[tuple[str, str]]) -> None:
        self._pool = DescriptorPool()
        self._files: dict[str, FileDescriptorProto] = {}
        self._implied: dict[str, set[indexes.Path]] = {}  # Each file's implicit messages.
        self._from_google: set[str] = set()  # A reference may have the name of such a file.
        self._hashes: dict[tuple[bool, bool], str] = {}
        for name, source in imports:
            self._add(name, source)
        self.file = self._add(_FILE, definition)
        self.descriptor = self._pool.FindFileByName(_FILE)
        self._indexed = self.file
        if not self.file.message_type and len(self.file.public_dependency) == 1:
            # Java's serializer indexes such a file as the one that it publicly imports.
            self._indexed = self._files[self.file.dependency[self.file.public_dependency[0]]]

    def serialized(self) -> str:
        return base64.b64encode(self.file.SerializeToString(deterministic=True)).decode()

    @cached_property
    def comparable(self) -> bytes:
        """Bytes that are equal for a text and for the descriptor in code generated from it."""
        file = FileDescriptorProto()
        self.descriptor.CopyToProto(file)
        messages = list(file.message_type)
        for field in file.extension:
            field.ClearField("json_name")
        for message in messages:
            messages += message.nested_type
            for field in (*message.field, *message.extension):
                if field.json_name == _json_name(field.name):
                    field.ClearField("json_name")
        return file.SerializeToString(deterministic=True)

    def canonical(self, normalize: bool, as_printed: bool = False) -> str:
        """A hash that is equal for all spellings.

        `as_printed` declares maps first, like Java and Go, unless a writer whose own file does so
        would have its records read as another message.
        """
        key = normalize, as_printed and self._moves_maps
        if key not in self._hashes:
            self._hashes[key] = sha256(self._arranged(*key)).hexdigest()
        return self._hashes[key]

    @cached_property
    def _moves_maps(self) -> bool:
        implied = self._implied.get(_FILE, ())
        return bool(implied) and indexes.maps_may_go_first(self.file, implied)

    def _arranged(self, normalize: bool, as_printed: bool) -> bytes:
        kind: Any = FileDescriptorProto
        if kind.DESCRIPTOR.file.name in self._from_google:
            # The pool's own class knows the custom options, and so writes them in a fixed order.
            own = self._pool.FindMessageTypeByName(kind.DESCRIPTOR.full_name)
            kind = message_factory.GetMessageClass(own)
        try:
            file = kind.FromString(self.comparable)
        except DecodeError:
            raise InvalidSchema("the value of an option is malformed") from None
        canonical.arrange(file, normalize, self._implied.get(_FILE, ()) if as_printed else ())
        return bytes(file.SerializePartialToString(deterministic=True))

    @cached_property
    def settles_indexes(self) -> bool:
        """Whether explicit map entries fix the message indexes, where `map<K, V>` would not."""
        return not self._implied.get(_FILE) and indexes.has_entry_before_message(self.file)

    def identify(
        self, written: tuple[int, ...], values: "RawValues"
    ) -> Iterator[tuple[indexes.Path | str, "RawValues"]]:
        """Groups values with these indexes by message path, or by the reason for having none."""
        implied = self._implied.get(self._indexed.name, ())
        paths = list(indexes.candidates(self._indexed.message_type, implied, written))
        if len(paths) < 2:
            index = ".".join(map(str, written))
            none = f"its schema does not fit: it has no message at index {index}"
            yield paths[0] if paths else none, values
            return
        messages = [self.message(path) for path in paths]
        names = " or ".join(shorten(message.full_name) for message in messages[:5])
        unclear = (
            f"its message may be {names}, since serializers differ on whether a map counts in"
            " message indexes; let the serializer register its own schema, without normalizing,"
            " or declare nested messages before map fields"
        )
        for fitting, chosen in indexes.group_by_fit(messages, values.data.to_pylist()).items():
            yield paths[fitting[0]] if len(fitting) == 1 else unclear, values.take(chosen)

    def message(self, path: indexes.Path) -> Any:
        """The descriptor of the message at a path, or None if there is none."""
        declared, names = self._indexed.message_type, [self._indexed.package]
        for index in path:
            if not 0 <= index < len(declared):
                return None
            names.append(declared[index].name)
            declared = declared[index].nested_type
        return self._pool.FindMessageTypeByName(".".join(filter(None, names)))

    def _add(self, name: str, source: str) -> FileDescriptorProto:
        if name in self._files:
            return self._files[name]
        try:
            return self._add_importing(name, source, [])
        except InvalidSchema:
            # Only now, since a file that compiles as it stands may declare those names itself.
            if not (missing := _missing_imports(source)):
                raise
        return self._add_importing(name, source, missing)

    def _add_importing(self, name: str, source: str, imports: list[str]) -> FileDescriptorProto:
        file = _from_base64(source)
        if file is None:
            # At the end, so that protoc's errors give the text's own line numbers.
            source += "".join(f'\nimport "{each}";' for each in imports)
        else:
            file.dependency.extend(imports)
        for wanted in _IMPORT.findall(source) if file is None else file.dependency:
            self._add_well_known(wanted)
        if file is None:
            known = FileDescriptorSet(file=self._files.values()).SerializeToString()
            file = FileDescriptorProto.FromString(_compile(indexes.for_protoc(source), known))
            self._implied[name] = indexes.restore_entries(file)
        file.name = name
        return self._link(file)

    def _add_well_known(self, name: Any) -> None:
        if name in self._files or type(name) is not str:
            return
        if name in standard_files.CONFLUENT_FILES:
            self._add(name, standard_files.CONFLUENT_FILES[name])
        elif file := standard_files.google_file(name):
            for wanted in file.dependency:
                self._add_well_known(wanted)
            self._from_google.add(self._link(file).name)

    def _link(self, file: FileDescriptorProto) -> FileDescriptorProto:
        file.ClearField("source_code_info")
        level = list(file.message_type)
        for _ in range(MAX_COLUMN_DEPTH):
            level = [nested for message in level for nested in message.nested_type]
        if level:
            raise InvalidSchema(f"its messages are nested more than {MAX_COLUMN_DEPTH} deep")
        for wanted in file.dependency:
            if wanted not in self._files:
                raise InvalidSchema(
                    f"it imports {shorten(wanted)}, which is not among its references"
                )
        try:
            self._pool.AddSerializedFile(file.SerializeToString())
        except (TypeError, ValueError, DecodeError) as error:
            raise InvalidSchema(str(error)[:300]) from None
        self._files[file.name] = file
        return file


def _json_name(name: str) -> str:
    first, *others = name.split("_")
    return first + "".join([word[:1].upper() + word[1:] for word in others])


def _missing_imports(source: str) -> list[str]:
    """The well-known files whose types or options the source names without importing them."""
    if (file := _from_base64(source)) is None:
        imported, names = imports_in(source), names_in(source)
    else:
        imported, messages = list(file.dependency), list(file.message_type)
        for message in messages:
            messages += message.nested_type
        names = [str(field.type_name) for message in messages for field in message.field]
    return [name for name in standard_files.files_declaring(names) if name not in imported]


def _from_base64(source: str) -> FileDescriptorProto | None:
    try:
        return FileDescriptorProto.FromString(base64.b64decode(source.strip(), validate=True))
    except ValueError:
        return None
    except DecodeError:
        raise InvalidSchema("it is neither .proto text nor a descriptor in base64") from None


@cached(
    LRUCache(4 * MAX_SCHEMA_BYTES, lambda compiled: KIB + len(compiled)),
    key=lambda source, imports: (sha256(source.encode()).digest(), sha256(imports).digest()),
    lock=threading.Lock(),
)
def _compile(source: str, imports: bytes) -> bytes:
    try:
        with tempfile.TemporaryDirectory(prefix="lakestream-protoc-") as name:
            folder = Path(name)
            (folder / "source").mkdir()
            (folder / "source" / _FILE).write_bytes(source.encode())
            (folder / "imports").write_bytes(imports)
            options = ["-Isource", "--descriptor_set_in=imports", "--descriptor_set_out=out", _FILE]
            result = subprocess.run(
                [sys.executable, "-c", _PROTOC, *options],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_COMPILE_SECONDS,
                check=False,
            )
            if result.returncode == 0:
                files = FileDescriptorSet.FromString((folder / "out").read_bytes())
                return files.file[0].SerializeToString()
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RegistryUnavailable(f"protoc could not be run: {type(error).__name__}") from None
    except DecodeError:
        raise InvalidSchema("its options are nested too deeply") from None
    raise _failure(result.returncode, result.stderr.decode(errors="replace"))


def _failure(status: int, output: str) -> Exception:
    lines = [line for line in output.splitlines() if _FILE in line and "warning:" not in line]
    if not lines:
        # A protoc that was killed or could not start is not the schema's fault. A crash is.
        crashed = -status in (signal.SIGABRT, signal.SIGSEGV)
        kind = InvalidSchema if crashed else RegistryUnavailable
        return kind(f"protoc ended with status {status}: {shorten(output.strip()[-80:])}")
    shown = (re.sub(rf"^.*{_FILE}:(?:(\d+):\d+:)? ?", _line, line)[:200] for line in lines[:5])
    return InvalidSchema(" ".join(shown))


def _line(match: re.Match[str]) -> str:
    return f"line {match[1]}: " if match[1] else ""
