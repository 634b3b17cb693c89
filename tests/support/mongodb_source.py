"""A MongoDB server, values of every BSON type, and the comparison of a reader's rows with them.

Documents are canonical extended JSON. The comparison follows the manual, and imports nothing of
the product.
"""

import base64
import json
import re
import socket
import subprocess
import uuid
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

from tests.support.connect import connect_artifacts
from tests.support.jvm import java
from tests.support.programs import program
from tests.support.reassembly import with_rescued
from tests.support.servers import Server
from tests.support.waiting import until


class MongoDb(Server):
    """A replica set of one. Its client is the Java driver that comes with Debezium."""

    def __init__(self):
        self.binary = program("mongod")
        super().__init__()
        (self.folder / "data").mkdir()
        self.url = f"mongodb://127.0.0.1:{self.port}/?replicaSet=one"
        self._shell = None

    def command(self):
        return [
            self.binary,
            *("--dbpath=data", "--bind_ip=127.0.0.1", f"--port={self.port}", "--nounixsocket"),
            *("--replSet=one", "--oplogSize=256", "--wiredTigerCacheSizeGB=0.25"),
            "--setParameter=diagnosticDataCollectionEnabled=false",
        ]

    def answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def start(self):
        super().start()
        shell = Path(__file__).with_name("MongoShell.java")
        with open(self.folder / "log", "ab") as log:
            self._shell = subprocess.Popen(
                java(connect_artifacts("mongodb"), shell, f"mongodb://127.0.0.1:{self.port}"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                encoding="utf-8",
            )
        members = [{"_id": 0, "host": f"127.0.0.1:{self.port}"}]
        self.run("admin", replSetInitiate={"_id": "one", "members": members})
        until(lambda: self.run("admin", hello=1)["isWritablePrimary"], what="a primary")
        return self

    def stop(self):
        if self._shell is not None:
            self._shell.kill()
            self._shell.communicate()
            self._shell = None
        super().stop()

    def run(self, database, **command):
        request = {"database": database, "command": command}
        print(json.dumps(request), file=self._shell.stdin, flush=True)
        line = self._shell.stdout.readline()
        assert line, f"the client exited:\n{self.log()[-3000:]}"
        answer = json.loads(line)
        if error := answer.get("error") or answer.get("writeErrors"):
            raise RuntimeError(error)
        return answer


def wrapped(name, *values):
    return [{name: str(value)} for value in values]


def moment(millis):
    return {"$date": {"$numberLong": str(millis)}}


def binary(data, subtype=0):
    return {"$binary": {"base64": base64.b64encode(data).decode(), "subType": f"{subtype:02x}"}}


OID = {"$oid": "596e275826f08b2730779e1f"}
_NOON, _PRICE = moment(1_769_860_800_005), {"$numberDecimal": "12.30"}
_NOT_FINITE = "NaN", "Infinity", "-Infinity"
VALUES = {
    "double": wrapped(
        "$numberDouble", 0.1, -0.0, 1.0, 5e-324, 1.7976931348623157e308, 1e23, *_NOT_FINITE
    ),
    "int": wrapped("$numberInt", -(2**31), 2**31 - 1, 0),
    "long": wrapped("$numberLong", -(2**63), 2**63 - 1, 2**53 + 1),
    "decimal": wrapped(
        "$numberDecimal", "12.30", "-0", "9" * 34, "1E-6176", f"9.{'9' * 33}E+6144", *_NOT_FINITE
    ),
    "string": ["", " a ", "é😀 \"'\\\n\0\u2028", "null", "12", "x" * 70_000],
    "boolean": [True, False],
    "objectId": [OID, {"$oid": "0" * 24}],
    "date": [_NOON, *map(moment, (0, -1, -62_135_596_800_001, 2**48, 2**63 - 1, -(2**63)))],
    "timestamp": [{"$timestamp": {"t": t, "i": t}} for t in (1, 2**31, 2**32 - 1)],
    "binary": [binary(b""), binary(b"\0\xff"), *(binary(b"\xfe" * 16, n) for n in (2, 3, 5, 128))],
    "uuid": [binary(bytes(range(16)), 4)],
    "regex": [{"$regularExpression": {"pattern": '^a/"\\d', "options": o}} for o in ("", "im")],
    "code": [{"$code": "f()"}],
    "codeWithScope": [{"$code": "f(x)", "$scope": {"x": _NOON}}],
    "symbol": [{"$symbol": "a"}],
    "pointer": [{"$dbPointer": {"$ref": "shop.other", "$id": OID}}],
    "reference": [{"$ref": "other", "$id": OID}],
    "bound": [{"$minKey": 1}, {"$maxKey": 1}],
    "undefined": [{"$undefined": True}],
    "object": [{}, {"at": _NOON, "in": {"price": _PRICE, "data": binary(b"\1")}}],
    "names": [{"a.b": _NOON, "": _PRICE, "$x": 1, "A": _NOON, "a": _PRICE, "é[0]": binary(b"\1")}],
    "array": [[], [None], [1, None, 2]],
    "arrays": [[[_NOON], [], [_NOON, None]], [[]]],
    "objects": [[{"price": _PRICE, "seen": [_NOON]}, {}, {"by": OID}]],
    "mixedArray": [[1, "a", _NOON, [OID], {"k": _PRICE}, binary(b"\1"), True]],
    "point": [{"type": "Point", "coordinates": [1.5, -2]}],
    "top.dotted": [_NOON],
    "__offset": [_NOON],
}
IDS = [
    *(1, "1", 1.5, True, None, "", 'é"', OID, OID["$oid"], _NOON, moment(-1), _PRICE),
    *(binary(b"\xff"), *VALUES["uuid"], *VALUES["timestamp"], *VALUES["bound"]),
    *wrapped("$numberLong", 2, 2**53, 2**53 + 1),
    *wrapped("$numberDouble", "NaN", 3.0, 1e300),
    *(binary(b"\xff", 128), {"a": 1, "b": _NOON}, {"b": _NOON, "a": 1}, {"a": [OID]}, {}),
]


def every_value(first_id):
    count = max(map(len, VALUES.values())) + 1
    return [
        {"_id": first_id + n}
        | {name: [*values, None][n % (len(values) + 1)] for name, values in VALUES.items()}
        for n in range(count)
    ]


class Collection:
    database = "shop"

    def __init__(self, server, name):
        self._server, self.name = server, name

    def run(self, command, **arguments):
        return self._server.run(self.database, **{command: self.name}, **arguments)

    def insert(self, *documents):
        self.run("insert", documents=documents)

    def update(self, query, change):
        """A change without operators replaces one document."""
        replaces = not next(iter(change)).startswith("$")
        self.run("update", updates=[{"q": query, "u": change, "multi": not replaces}])

    def delete(self, query):
        self.run("delete", deletes=[{"q": query, "limit": 0}])

    def difference(self, rows):
        """The documents that `rows` lack, and the rows that are too many."""
        found, left = [], []
        for row in rows:
            fields = {name: value for name, value in row.items() if not _OWN.fullmatch(name)}
            left.append(with_rescued(_by_field_names(fields), row.get("__rescued")))
        for document in self.run("find", batchSize=10_000)["cursor"]["firstBatch"]:
            twins = [row for row in left if _is_same(document["_id"], row.get("_id"))]
            if equal := [row for row in twins if _is_same(document, row)]:
                del left[next(n for n, row in enumerate(left) if row is equal[0])]
                continue
            found.append(f"lacks {document['_id']}")
            for row in twins[:1]:
                pairs = ((name, document.get(name), row.get(name)) for name in document | row)
                found += [
                    f"{n}: {b!r:.300} for {a!r:.300}" for n, a, b in pairs if not _is_same(a, b)
                ]
        return [*found, *(f"has {row.get('_id')!r}" for row in left)]


_OWN = re.compile("__(partition|offset|timestamp|key|key_id|headers|rescued)")
_ISO = re.compile(r"([+-]?[0-9]+)(-..-..T.*)")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def _by_field_names(value):
    if type(value) is dict:
        return {re.sub(r"__[0-9]+\Z", "", k): _by_field_names(item) for k, item in value.items()}
    return list(map(_by_field_names, value)) if type(value) is list else value


def _millis(value):
    """The calendar repeats itself every 400 years, which takes any year into Python's range."""
    cycles = 0
    if type(value) is str and (found := _ISO.fullmatch(value)):
        cycles, year = divmod(int(found[1]) - 2000, 400)
        value = datetime.fromisoformat(f"{2000 + year}{found[2]}")
    if type(value) is not datetime:
        return None
    return (value - _EPOCH) // timedelta(milliseconds=1) + cycles * 146_097 * 86_400_000


def _is_same(sent, found):
    """A date, bytes and a number that is not finite may be text: rescued, or among other types."""
    is_number = type(found) in (int, float, Decimal)
    if type(found) is bytes and "$binary" not in (sent if type(sent) is dict else ()):
        found = found.decode(errors="replace")  # A binary column has a text as its UTF-8.
    match sent:
        case {"$oid": text} | {"$symbol": text} | {"$code": text} if len(sent) == 1:
            return found == text
        case {"$numberDouble": text} | {"$numberDecimal": text} if text in _NOT_FINITE:
            return found == text or (type(found) is float and json.dumps(found) == text)
        case {"$numberDouble": text}:
            return is_number and float(found) == float(text)
        case {"$numberInt": text} | {"$numberLong": text} | {"$numberDecimal": text}:
            return is_number and Decimal(text) in (found, Decimal(str(found)))
        case {"$date": {"$numberLong": text}}:
            return _millis(found) == int(text)
        case {"$binary": {"base64": text, "subType": "04"}} if type(found) is str:
            return found == str(uuid.UUID(bytes=base64.b64decode(text)))
        case {"$binary": {"base64": text}}:
            return found in (text, base64.b64decode(text))
        case {"$timestamp": members} | {"$regularExpression": members} | {"$dbPointer": members}:
            return _is_same(members, found)
        case {"$undefined": True}:
            return found is None
        case dict():
            return type(found) is dict and all(
                _is_same(sent.get(name), found.get(name)) for name in sent | found
            )
        case list():
            same_length = type(found) is list and len(sent) == len(found)
            return same_length and all(map(_is_same, sent, found))
    return type(sent) is type(found) and sent == found
