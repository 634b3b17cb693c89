"""Checks the compatibility of Avro schemas."""

from lakestream.schemas.avro.schema import NAMED, AvroType
from lakestream.schemas.compatibility import CompatibilityCheck, at, subpath
from lakestream.schemas.errors import shorten

_PROMOTIONS = {
    "int": ("long", "float", "double"),
    "long": ("float", "double"),
    "float": ("double",),
    "string": ("bytes",),
    "bytes": ("string",),
}


class AvroCheck(CompatibilityCheck[AvroType]):
    """Applies the schema resolution rules of the Avro specification."""

    def compare(self, reader: AvroType, writer: AvroType, path: str) -> list[str]:
        if writer.kind == "union":
            return [p for member in writer.members for p in self.problems(reader, member, path)]
        if reader.kind == "union":
            self.spend(len(reader.members) // 16)
            found = [self.problems(m, writer, path) for m in reader.members if _match(m, writer)]
            return min(found, key=len, default=[at(path, f"the union lacks {_named(writer)}")])
        if not _match(reader, writer):
            return [at(path, f"{_named(writer)} cannot be read as {_named(reader)}")]
        match reader.kind:
            case "record":
                return self._records(reader, writer, path)
            case "array" | "map":
                return self.problems(reader.members[0], writer.members[0], path)
            case "fixed" if reader.attributes["size"] != writer.attributes["size"]:
                return [at(path, f"the size of {_named(reader)} differs")]
            case "enum" if "default" not in reader.attributes:
                lost = set(writer.attributes["symbols"]) - set(reader.attributes["symbols"])
                if lost:
                    symbols = shorten(", ".join(sorted(lost)))
                    return [at(path, f"the enum lacks {symbols} and has no default")]
        return []

    def _records(self, reader: AvroType, writer: AvroType, path: str) -> list[str]:
        self.spend(len(reader.fields) + len(writer.fields))
        written = {member.name: member.type for member in writer.fields}
        found = []
        for member in reader.fields:
            where = subpath(path, member.name)
            name = next((n for n in (member.name, *member.aliases) if n in written), None)
            if name is not None:
                found += self.problems(member.type, written[name], where)
            elif not member.has_default:
                found.append(at(where, "it is not written, and has no default"))
        return found


def _match(reader: AvroType, writer: AvroType) -> bool:
    if reader.kind != writer.kind:
        return reader.kind in _PROMOTIONS.get(writer.kind, ())
    if reader.kind not in NAMED:
        return True
    aliases = (alias.rpartition(".")[2] for alias in reader.attributes.get("aliases", ()))
    return writer.short_name == reader.short_name or writer.short_name in aliases


def _named(avro: AvroType) -> str:
    return f"{avro.kind} {shorten(avro.name)}".strip()
