"""A PostgreSQL table with every kind of column, and seeded random statements for it.

PostgreSQL is also the judge: a reader's rows are cast to the source's types, and compared there.
"""

import base64
import itertools
import json
import re
from collections import Counter
from decimal import Decimal

import psycopg
from psycopg.sql import Literal

PRELUDE = """
CREATE EXTENSION hstore; CREATE EXTENSION ltree; CREATE EXTENSION citext;
CREATE TYPE mood AS ENUM ('sad', 'fine'); CREATE DOMAIN positive AS int CHECK (VALUE > 0)
"""
_FLOATS = ["NaN", "Infinity", "-Infinity", "0.1", "-2.5"]
_INFINITE = ["infinity", "-infinity"]
_TEXTS = ["", " a ", "é😀 \"'\\\n", "null", "12"]
_LONG = "x" * 3000  # It is stored out of line, and so left out of an update that keeps it.
# Each type's values, as PostgreSQL reads them.
VALUES = {
    "boolean": ["true", "false"],
    "smallint": ["-32768", "32767", "0"],
    "int": ["-2147483648", "2147483647", "0", "7"],
    "bigint": ["-9223372036854775808", "9223372036854775807", "9007199254740993", "0"],
    "oid": ["0", "4294967295"],
    "real": [*_FLOATS, "3.4028235e38", "1e-45"],
    "double precision": [*_FLOATS, "1.7976931348623157e308", "5e-324", "3.0029327960829212e25"],
    "numeric(10,2)": ["99999999.99", "-0.01", "12.35", "0"],
    "numeric(12,4)": ["1234567.8901", "-0.0001", "0.05"],
    "numeric(11,1)": ["0.1", "-99999.9"],
    "numeric(38,0)": ["9" * 38, "-1"],
    "numeric(60,10)": ["9" * 50 + ".0123456789", "1.5"],
    "numeric(50,45)": ["0." + "1" * 45, "-12345"],
    "numeric": ["1e1000", "-1e-300", "0.10", "123456789012345678901234567890123456789012.5"],
    "money": ["-92233720368547758.08", "92233720368547758.07", "1.5"],
    "text": [*_TEXTS, _LONG],
    "varchar(20)": _TEXTS,
    "char(5)": ["a", "é😀"],
    "citext": ["Ab"],
    "bytea": ["", r"\x00ff", _LONG],
    "bit(1)": ["0", "1"],
    "bit(12)": ["101000000001", "000000000000"],
    "date": ["2026-01-31", "0001-01-01", "1582-10-10", "9999-12-31", "12000-01-01", *_INFINITE],
    "time": ["00:00", "23:59:59.999999", "24:00:00"],
    "time(3)": ["01:02:03.456", "24:00:00"],
    "timetz": ["01:02:03.000004+00", "23:59:59+00"],
    "timestamp": [
        *("2026-01-31 01:02:03.456789", "1969-12-31 23:59:59.999999", "0001-01-01"),
        *("9999-12-31 23:59:59.999999", "20000-01-01", "0044-03-15 BC", *_INFINITE),
    ],
    "timestamp(3)": ["2026-01-31 01:02:03.456", "1900-01-01", *_INFINITE],
    "timestamptz": ["2026-01-31 01:02:03.456789+05:30", "1969-01-01Z", "20000-01-01Z", *_INFINITE],
    "interval": ["0", "-00:00:00.000001", "1000:00:01.5"],
    "uuid": ["00000000-0000-0000-0000-000000000000", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"],
    "json": ['{"b": 1,  "a": [1e400]}', "null", '"x"'],
    "jsonb": ['{"a": {"b": [1, null]}}', "[]", json.dumps([_LONG])],
    "xml": ["<a b='1'>é</a>"],
    "inet": ["10.0.0.1/8", "::1"],
    "cidr": ["10.0.0.0/8"],
    "macaddr": ["08:00:2b:01:02:03"],
    "macaddr8": ["08:00:2b:01:02:03:04:05"],
    "int4range": ["[1,5)", "empty"],
    "int8range": ["(,9223372036854775807)"],
    "numrange": ["[0.1,)"],
    "daterange": ["[2026-01-01,infinity)"],
    "tsrange": ["[2026-01-01 01:02:03.5,2027-01-01)"],
    "tstzrange": ["[2026-01-01Z,)"],
    "tsvector": ["a:1 cat:2"],
    "point": ["(1.5,-2)"],
    "hstore": ["a=>1, b=>NULL", "", f"k=>{_LONG}"],
    "ltree": ["a.b.c"],
    "mood": ["sad", "fine"],
    "positive": ["1"],
    "boolean[]": ["{t,f,NULL}", "{}"],
    "smallint[]": ["{-32768,NULL}"],
    "int[]": ["{1,NULL,-2147483648}", "{}", "{" + ",".join(["7"] * 999) + "}"],
    "bigint[]": ["{9223372036854775807}", "{" + ",".join(["7"] * 999) + "}"],
    "double precision[]": ["{NaN,-Infinity,0.1,NULL}"],
    "numeric(10,2)[]": ["{1.50,NULL,-99999999.99}"],
    "text[]": ['{"",NULL,"a,b",é}', "{}", f"{{{_LONG},y}}"],
    "uuid[]": ["{a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11}"],
    "date[]": ["{2026-01-31,NULL}", "{12000-01-01," + ",".join(["2026-01-31"] * 999) + "}"],
    "timestamp[]": ['{"2026-01-31 01:02:03.456789",infinity}'],
    "timestamptz[]": ['{"2026-01-31 01:02:03.456789Z"}'],
    "jsonb[]": ['{"{\\"a\\": 1}"}'],
    "mood[]": ["{sad,fine}"],
}
# The changes of type after which old rows have the values that PostgreSQL gives them.
RETYPES = {
    "numeric(10,2)": ["numeric(12,4)", "numeric", "text", "numeric(11,1)"],
    "numeric(12,4)": ["numeric(60,10)", "numeric(11,1)"],
    "numeric(11,1)": ["numeric(38,0)", "numeric(60,10)"],
    "smallint": ["int", "numeric(10,2)", "text"],
    "int": ["text", "bigint", "double precision", "numeric(38,0)"],
    "bigint": ["numeric(38,0)", "text", "numeric"],
    "timestamp": ["timestamptz"],
    "timestamp(3)": ["timestamp", "timestamptz"],
    "timestamptz": ["timestamp"],
    "date": ["timestamp", "timestamptz"],
    "boolean": ["text"],
    "uuid": ["text"],
    "varchar(20)": ["text"],
    "int[]": ["bigint[]", "text[]"],
}
FIRST_RETYPES = [("numeric(10,2)", "numeric(12,4)"), ("int", "text"), ("timestamp", "timestamptz")]
_YEAR = re.compile("([+-]?[0-9]+)-(.*)")
_STORED_APART = ("text", "bytea", "jsonb", "hstore", "int[]", "bigint[]", "text[]", "date[]")


def connect(server):
    return psycopg.connect(server.url(), autocommit=True, options="-c TimeZone=UTC")


class RandomTable:
    """Its column `id` is the primary key if it is `keyed`. Otherwise rows may be equal."""

    def __init__(self, db, name, random, *, keyed, logs_old_rows):
        self.name, self.keyed = name, keyed
        self._db, self._random, self._numbers = db, random, itertools.count(1)
        self.columns = {f"c{next(self._numbers)}": type_ for type_ in VALUES}
        self._retypes = list(FIRST_RETYPES)
        columns = ", ".join(f"{name} {type_}" for name, type_ in self.columns.items())
        self._run(f"CREATE TABLE @ (id int {'PRIMARY KEY' * keyed}, {columns})")
        if logs_old_rows:
            self._run("ALTER TABLE @ REPLICA IDENTITY FULL")
        for column in self.columns:
            self._store_apart(column)

    def insert_every_value(self):
        for n in range(max(map(len, VALUES.values())) + 1):
            self._insert(
                {c: [*VALUES[t], None][n % (len(VALUES[t]) + 1)] for c, t in self.columns.items()}
            )

    def next_step(self):
        weights = {"insert": 8, "copy": 2, "update": 12, "move": 4, "delete": 4, "truncate": 1}
        weights |= {"add": 2, "drop": 1, "retype": 4}
        return self._random.choices(list(weights), list(weights.values()))[0]

    def step(self, name):
        with self._db.transaction():
            getattr(self, f"_{name}")()
            if name in ("add", "drop", "retype", "truncate"):
                self._insert()  # The log has no ALTER TABLE: the next event shows it.

    def difference(self, rows):
        """The source's rows that `rows` lack, and those that they have too many."""
        names, types = ["id", *self.columns], ["int", *self.columns.values()]
        ours = Counter()
        for row in rows:
            exact = json.loads(row.get("__rescued") or "{}", parse_float=Decimal)
            values = (
                _literal(_exact(row.get(name), name, exact), type_)
                for name, type_ in zip(names, types, strict=True)
            )
            casts = [_as_text(f"({v})::{t}", t) for v, t in zip(values, types, strict=True)]
            ours[self._evaluated(casts)] += 1
        theirs = Counter(self._run(f"SELECT {', '.join(map(_as_text, names, types))} FROM @"))
        lacking, surplus = (list(each.elements()) for each in (theirs - ours, ours - theirs))
        found = set()
        for row in lacking:
            twin = next((other for other in surplus if other[0] == row[0]), None)
            cells = zip(names, types, row, twin or row, strict=True)
            found |= {f"{n} {t}: {b!r:.60} for {a!r:.60}" for n, t, a, b in cells if a != b}
        ids = [sorted(row[0] for row in part) for part in (lacking, surplus)]
        return [f"lacks {ids[0]}, has {ids[1]}", *sorted(found)] if lacking or surplus else []

    def _evaluated(self, expressions):
        try:
            return self._db.execute(f"SELECT {', '.join(expressions)}").fetchone()
        except psycopg.DataError:
            if len(expressions) == 1:
                return (f"invalid {expressions[0]}",)
            return tuple(self._evaluated([each])[0] for each in expressions)

    def _insert(self, values=None):
        values = values or {name: self._value(type_) for name, type_ in self.columns.items()}
        row = ", ".join(_quoted(value) for value in values.values())
        self._run(f"INSERT INTO @ (id, {', '.join(values)}) VALUES ({next(self._numbers)}, {row})")

    def _copy(self):
        for _ in range(2):
            id_ = next(self._numbers) if self.keyed else "id"
            names = ", ".join(self.columns)
            self._run(f"INSERT INTO @ (id, {names}) SELECT {id_}, {names} FROM @ {self._one()}")

    def _update(self):
        names = self._random.sample(sorted(self.columns), 4)
        changes = ", ".join(f"{n} = {_quoted(self._value(self.columns[n]))}" for n in names)
        self._run(f"UPDATE @ SET {changes} {self._random.choice([self._one(), self._some()])}")

    def _move(self):
        self._run(f"UPDATE @ SET id = {next(self._numbers)} {self._one()}")

    def _delete(self):
        self._run(f"DELETE FROM @ {self._one()}")

    def _truncate(self):
        self._insert()
        self._run("TRUNCATE @")
        for _ in range(4):
            self._insert()

    def _add(self):
        name, type_ = f"c{next(self._numbers)}", self._random.choice(sorted(VALUES))
        self.columns[name] = type_
        defaults = {"int": "7", "text": "'none'", "boolean": "true", "numeric(10,2)": "1.5"}
        if self._random.random() < 0.5:
            self._run(f"ALTER TABLE @ ADD {name} {type_}")
        else:
            self.columns[name] = type_ = self._random.choice(sorted(defaults))
            self._run(f"ALTER TABLE @ ADD {name} {type_} DEFAULT {defaults[type_]}")
            self._run(f"UPDATE @ SET {name} = {name}")  # As the guide says.
        self._store_apart(name)

    def _drop(self):
        needed = {old for old, _ in self._retypes}
        name = self._random.choice([n for n, type_ in self.columns.items() if type_ not in needed])
        del self.columns[name]
        self._run(f"ALTER TABLE @ DROP {name}")

    def _retype(self):
        if self._retypes:
            old, new = self._retypes.pop()
            name = next(name for name, type_ in self.columns.items() if type_ == old)
        else:
            name = self._random.choice([n for n, type_ in self.columns.items() if type_ in RETYPES])
            new = self._random.choice(RETYPES[self.columns[name]])
        self.columns[name] = new
        self._run(f"ALTER TABLE @ ALTER {name} DROP DEFAULT, ALTER {name} TYPE {new}")
        self._store_apart(name)

    def _store_apart(self, name):
        if self.columns[name] in _STORED_APART:
            self._run(f"ALTER TABLE @ ALTER {name} SET STORAGE EXTERNAL")
        else:
            self._run(f"ALTER TABLE @ ALTER {name} SET STORAGE PLAIN")

    def _value(self, type_):
        return self._random.choice([None, *VALUES[type_]])

    def _one(self):
        rows = self._run("SELECT ctid::text FROM @ ORDER BY id, ctid")
        return f"WHERE ctid = '{self._random.choice(rows)[0]}'" if rows else "WHERE false"

    def _some(self):
        return f"WHERE mod(id, 4) = {self._random.randrange(4)}"

    def _run(self, statement):
        cursor = self._db.execute(statement.replace("@", self.name))
        return cursor.fetchall() if cursor.description else None


def _as_text(expression, type_):
    """Debezium drops the zeros at the end of a `numeric` without a scale."""
    return f"trim_scale({expression})::text" if type_ == "numeric" else f"{expression}::text"


def _quoted(text):
    return Literal(text).as_string()


def _exact(value, path, rescued):
    if path in rescued:
        return rescued[path]
    if type(value) is list:
        return [_exact(item, f"{path}[{n}]", rescued) for n, item in enumerate(value)]
    return value


def _literal(value, type_):
    """A value as a reader gives it, in the form that Debezium's manual describes, as SQL."""
    if value is None:
        return "NULL"
    if type_.endswith("[]"):
        return (
            f"ARRAY[{', '.join(f'{_literal(item, type_[:-2])}::{type_[:-2]}' for item in value)}]"
        )
    if type_ in ("bytea", "bit(12)"):
        value = base64.b64decode(value) if type(value) is str else value
        value = (
            f"\\x{value.hex()}" if type_ == "bytea" else f"{int.from_bytes(value, 'little'):012b}"
        )
    elif type_ == "bit(1)":
        value = int(value)
    elif type_ == "interval":
        value = f"{value} microseconds"
    elif type_ == "point":
        value = f"({value['x']},{value['y']})"
    elif type_ == "hstore":
        pairs = "coalesce(hstore(array_agg(key), array_agg(value)), '')"
        return f"SELECT {pairs} FROM json_each_text({_quoted(value)})"
    elif type_.startswith(("date", "timestamp")) and (found := _YEAR.fullmatch(str(value))):
        year, rest = int(found[1]), found[2]
        value = f"{year:04}-{rest}" if year > 0 else f"{1 - year:04}-{rest} BC"
    return _quoted(str(value))
