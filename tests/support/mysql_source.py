"""A MySQL server, a table with every kind of column, and the comparison of a reader's rows with it.

The comparison follows the manual, and imports nothing of the product.
"""

import json
import os
import re
import struct
import subprocess
from collections import Counter
from datetime import date, datetime, time, timedelta
from decimal import Decimal

from tests.support.programs import program
from tests.support.servers import Server


class MySql(Server):
    """It has the database `shop`. By default MySQL logs whole rows, and has no GTIDs."""

    user = "lakestream"
    password = "mysql-test-password"

    def __init__(self):
        self.bin = program("mysqld").parent
        super().__init__()
        self.variables = {"TZ": "UTC"}
        self._mysqld = [self.bin / "mysqld", "--no-defaults", f"--datadir={self.folder}/data"]
        self._mysqld += ["--user=root"] * (os.geteuid() == 0)
        account = f"{self.user}@'127.0.0.1'"
        (self.folder / "init.sql").write_text(
            f"CREATE USER {account} IDENTIFIED BY '{self.password}';\n"
            f"GRANT ALL ON *.* TO {account};\nCREATE DATABASE shop;\n"
        )
        first = [*self._mysqld, "--initialize", f"--init-file={self.folder}/init.sql"]
        made = subprocess.run(first, capture_output=True, text=True)
        if made.returncode:
            raise RuntimeError(f"mysqld --initialize failed:\n{made.stderr}")

    def command(self):
        return [
            *self._mysqld,
            *("--bind-address=127.0.0.1", f"--port={self.port}", "--skip-name-resolve"),
            *("--mysqlx=OFF", f"--socket={self.folder}/socket"),
            *("--sync-binlog=0", "--innodb-flush-log-at-trx-commit=0"),
        ]

    def answers(self):
        try:
            return self.execute("SELECT 1")
        except RuntimeError:
            return False

    def use_gtids(self, wanted):
        modes = ["OFF", "OFF_PERMISSIVE", "ON_PERMISSIVE", "ON"][:: 1 if wanted else -1]
        ((now,),) = self.execute("SET GLOBAL enforce_gtid_consistency = ON; SELECT @@gtid_mode")
        for mode in modes[modes.index(now) + 1 :]:
            self.execute(f"SET GLOBAL gtid_mode = {mode}")

    def login(self):
        """As Debezium's settings."""
        names = "hostname", "port", "user", "password"
        values = "127.0.0.1", str(self.port), self.user, self.password
        return {f"database.{name}": value for name, value in zip(names, values, strict=True)}

    def execute(self, statements):
        """Runs them in a session that allows zero dates, and returns their rows as texts."""
        client = [self.bin / "mysql", "--no-defaults", "--batch", "--skip-column-names"]
        client += ["--host=127.0.0.1", f"--port={self.port}", f"--user={self.user}"]
        done = subprocess.run(
            [*client, "--default-character-set=utf8mb4", "shop"],
            input=f"SET sql_mode = ''; {statements}",
            env={"MYSQL_PWD": self.password},
            capture_output=True,
            encoding="utf-8",
        )
        if done.returncode:
            raise RuntimeError(f"{statements[:200]}: {done.stderr}")
        return [line.split("\t") for line in done.stdout.splitlines()]


def _texts(*values):
    return [f"'{value}'" for value in values]


def _shapes(*texts, srid=0):
    return [f"ST_GeomFromText('{text}', {srid})" for text in texts]


def _integers(name, bits):
    return {
        name: [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, 0],
        f"{name} unsigned": [0, 2 ** (bits - 1), 2**bits - 1],
    }


_TEXTS = _texts("", " a ", "é😀 \"''\\\\\\n\\0", "null", "12")
_BYTES = ["''", "x'00ff'", "x'ff00'"]
_LONG = "repeat('x', 70000)"
_DATETIMES = _texts(
    *("2026-01-31 01:02:03.456789", "1969-12-31 23:59:59.4", "1000-01-01", "1582-10-04 12:00"),
    *("9999-12-31 23:59:59.4", "0000-00-00", "2026-00-00"),
)
_TIMESTAMPS = _texts("1970-01-01 00:00:01", "2038-01-19 03:14:07.499999", "0000-00-00")
_TIMES = _texts(
    *("00:00:00", "23:59:59.499999", "24:00:00", "838:59:59", "-838:59:59", "-01:02:03.25"),
    *("-00:00:01", "100:00:00.5"),
)
# Each type's values, as SQL.
VALUES = {
    **_integers("tinyint", 8),
    **_integers("smallint", 16),
    **_integers("mediumint", 24),
    **_integers("int", 32),
    **_integers("bigint", 64),
    "int(5) zerofill": [7, 2**32 - 1],
    "boolean": [0, 1, 2, -1],
    "float": [0.1, -2.5, "3.4028234e38", "1e-45", 16777216],
    "double": [0.1, "1.7976931348623157e308", "5e-324", "3.0029327960829212e25"],
    "decimal(10,2)": ["99999999.99", "-0.01", 0],
    "decimal(38,0)": ["9" * 38, -1],
    "decimal(65,0)": ["-" + "9" * 65, 1],
    "decimal(65,30)": ["9" * 35 + "." + "9" * 30, "-0." + "0" * 29 + "1", 1.5],
    "bit(1)": [0, 1],
    "bit(12)": ["b'101000000001'", 0, 1],
    "bit(64)": [2**64 - 1, 2**63, 1],
    "char(20)": _TEXTS,
    "varchar(20)": _TEXTS,
    "varchar(20) character set latin1": _texts("é€"),
    "varchar(20) character set utf16": _texts("é😀"),
    "tinytext": _TEXTS,
    "text": _TEXTS,
    "mediumtext": [_LONG],
    "longtext": [_LONG],
    "binary(4)": _BYTES,
    "varbinary(4)": _BYTES,
    "tinyblob": _BYTES,
    "blob": _BYTES,
    "mediumblob": [_LONG],
    "longblob": [_LONG],
    "enum('sad','fine','é')": _texts("sad", "é", "invalid"),
    "set('a','b','c')": _texts("", "a", "c,a"),
    "json": [
        *_texts('{"b": 1, "a": [1e300, null, {"é": "😀"}]}', "null", '"x"', "[]", "0.1"),
        *_texts("18446744073709551615", "true"),
    ],
    "year": [1901, 2155],
    "date": _texts(
        *("2026-01-31", "1000-01-01", "1582-10-10", "9999-12-31", "0000-00-00", "2026-01-00")
    ),
    "time": _TIMES,
    "time(3)": _TIMES,
    "time(6)": _TIMES,
    "datetime": _DATETIMES,
    "datetime(3)": _DATETIMES,
    "datetime(6)": _DATETIMES,
    "timestamp": _TIMESTAMPS,
    "timestamp(6)": _TIMESTAMPS,
    "geometry": [*_shapes("POINT(1 2)"), *_shapes("LINESTRING(0 0, 1 1)", srid=3857)],
    "point": [*_shapes("POINT(1.5 -2)"), *_shapes("POINT(1 2)", srid=4326)],
    "linestring": _shapes("LINESTRING(0 0, 1 1)"),
    "polygon": _shapes("POLYGON((0 0, 1 0, 1 1, 0 0))"),
    "multipoint": _shapes("MULTIPOINT(0 0, 1 1)"),
    "multilinestring": _shapes("MULTILINESTRING((0 0, 1 1))"),
    "multipolygon": _shapes("MULTIPOLYGON(((0 0, 1 0, 1 1, 0 0)))"),
    "geomcollection": _shapes("GEOMETRYCOLLECTION(POINT(1 2))", "GEOMETRYCOLLECTION EMPTY"),
}
_NUMBERS = re.compile("(tiny|small|medium|big)?int|boolean|decimal|year")
_SHAPES = re.compile("geom.*|(multi)?(point|linestring|polygon)")
_CLOCK = re.compile(r"(-?)([0-9]+):([0-9]+):([0-9.]+)")
_ZERO_DATE = re.compile("....-(00-..|..-00)")


class Table:
    """`@` in a statement stands for its name."""

    database = "shop"

    def __init__(self, server, name):
        self._server, self.name = server, name
        self.reads_rescued = True  # Otherwise the columns themselves must have the values.

    def run(self, *statements):
        return self._server.execute("; ".join(statements).replace("@", self.name))

    def create_with_every_type(self, id_="int PRIMARY KEY"):
        columns = ", ".join(f"c{n} {type_}" for n, type_ in enumerate(VALUES))
        self.run(f"CREATE TABLE @ (id {id_}, {columns})")

    def insert_every_value(self, first_id):
        cycles = [[*map(str, values), "NULL"] for values in VALUES.values()]
        rows = (
            ", ".join([str(first_id + n), *(cycle[n % len(cycle)] for cycle in cycles)])
            for n in range(max(map(len, cycles)))
        )
        self.run(f"INSERT INTO @ VALUES ({'), ('.join(rows)})")

    def difference(self, rows):
        """The source's rows that `rows` lack, and those that they have too many."""
        described = self.run("SHOW COLUMNS FROM @")
        types = {name: type_.replace("tinyint(1)", "boolean") for name, type_, *_ in described}
        cells = ", ".join(_selected(name, type_) for name, type_ in types.items())
        theirs = Counter(
            tuple(map(_of_source, row, types.values()))
            for row in self.run(f"SELECT {cells} FROM @")
        )
        ours = Counter()
        for row in rows:
            if self.reads_rescued:
                row = row | json.loads(row.get("__rescued") or "{}", parse_float=Decimal)
            ours[tuple(_of_reader(row.get(name), type_) for name, type_ in types.items())] += 1
        lacking, surplus = (list(each.elements()) for each in (theirs - ours, ours - theirs))
        found = set()
        for row in lacking:
            twin = next((other for other in surplus if other[0] == row[0]), row)
            pairs = zip(types.items(), row, twin, strict=True)
            found |= {f"{c}, row {row[0]}: {b!r:.60} for {a!r:.60}" for c, a, b in pairs if a != b}
        ids = [[str(row[0]) for row in part] for part in (lacking, surplus)]
        return [f"lacks {ids[0]}, has {ids[1]}", *sorted(found)] if lacking or surplus else []


def _family(type_):
    name = re.match("[a-z]+", type_)[0]
    if _NUMBERS.fullmatch(name):
        return "number"
    if _SHAPES.fullmatch(name):
        return "shape"
    return "bytes" if name.endswith(("binary", "blob")) else name


def _selected(name, type_):
    """Gives the value in hexadecimal. MySQL would print a float with only six digits."""
    family = _family(type_)
    if family in ("bytes", "shape"):
        return f"hex(`{name}`)"
    value = {"float": f"`{name}` + 0e0", "bit": f"`{name}` + 0"}.get(family, f"`{name}`")
    return f"hex(convert({value} USING utf8mb4))"


def _of_source(cell, type_):
    if cell == "NULL":
        return None
    family, data = _family(type_), bytes.fromhex(cell)
    if family in ("bytes", "shape"):
        return data
    text = data.decode()
    if family in ("date", "datetime", "timestamp"):
        zone = "Z" if family == "timestamp" else ""
        return None if _ZERO_DATE.match(text) else datetime.fromisoformat(text + zone)
    return _of_reader(int(text) if family == "bit" else text, type_)


def _json_number(text):
    return int(float(text)) if float(text).is_integer() else float(text)


def _of_reader(value, type_):
    if value is None:
        return None
    match _family(type_):
        case "number":
            return Decimal(value)
        case "float":
            return struct.unpack("f", struct.pack("f", float(value)))[0]
        case "double":
            return float(value)
        case "bit":
            return int.from_bytes(value, "little") if type(value) is bytes else int(value)
        case "json":
            return json.dumps(json.loads(value, parse_float=_json_number), sort_keys=True)
        case "shape":  # As MySQL stores it.
            return struct.pack("<I", value["srid"] or 0) + value["wkb"]
        case "date" if type(value) is date:
            return datetime.combine(value, time())
        case "time":
            sign, hours, minutes, seconds = _CLOCK.fullmatch(str(value)).groups()
            span = timedelta(hours=int(hours), minutes=int(minutes), seconds=float(seconds))
            return -span if sign else span
    return value
