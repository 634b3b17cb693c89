"""JSON with half a surrogate pair, as JavaScript writes for an emoji that was cut in two."""

import json

import duckdb
import pyarrow as pa

from lakestream.schemas.columns.half_pairs import is_cut
from tests.support.decoding import decode, outcomes, rescued_of
from tests.support.json_tables import causes, plain, rescued, table_of

CUT, SHOWN, EXACT = "hi \ud83d", "hi \ufffd", {"base64": "aGkg7aC9"}


def test_its_column_has_the_rest_and_its_bytes_are_rescued_wherever_it_is():
    clean = {"s": "😀", "n": 1}
    cut = {"s": CUT, "n": CUT, "l": ["", CUT], "m": {"k": CUT}}
    columns = {"s": pa.string(), "n": pa.int64(), "m": pa.map_(pa.string(), pa.string())}
    decoded = plain(*[clean] * 70, {"n": [CUT]}, cut, columns=columns)
    assert outcomes(decoded)[-1] == {"s": SHOWN, "n": None, "l": ["", SHOWN], "m": {"k": SHOWN}}
    assert rescued(decoded)[-3:] == [
        {},
        {"n": [SHOWN], "n[0]": EXACT},
        dict.fromkeys(["s", "n", "l[1]", "m.k"], EXACT),
    ]
    assert {field for field, _ in causes(decoded)} == {"s", "n", "l", "m"}
    query = "select decode(from_base64(__rescued ->> '$.s.base64')[:3]) from rows offset 71"
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        database.register("rows", table_of(decoded))
        assert database.sql(query).fetchall() == [("hi ",)]


def test_a_name_has_its_escape_as_text_so_that_two_stay_two():
    decoded = plain(r'{"\ud83d": 1, "\ud83e": 2}', {"\ud83d": 1, r"\ud83d": 2})
    row, clash = outcomes(decoded)
    assert row == {r"\ud83d": 1, r"\ud83e": 2}
    assert "half a surrogate pair" in clash


def test_without_rescue_or_past_a_limit_its_record_is_bad():
    assert "half a surrogate pair" in outcomes(plain({"s": CUT}, rescue=False))[0]
    deep = "[" * 200 + json.dumps(CUT) + "]" * 200
    long_paths, too_deep, row = outcomes(plain({"k" * 9000: [CUT] * 900}, deep, {"n": 1}))
    assert ("too long" in long_paths, "nested" in too_deep, row["n"]) == (True, True, 1)


def test_under_a_schema():
    schema = {"type": "struct", "fields": [{"field": "s", "type": "string"}]}
    wrapped = json.dumps({"schema": schema, "payload": {"s": CUT, "t": "\\ud83d😀"}})
    for decoded, name, more in [
        (decode("JSON", None, [wrapped]), "s", {"t": "\\ud83d😀"}),
        (decode("JSON_SCHEMA", {"type": "string"}, [json.dumps(CUT)]), "payload", {}),
    ]:
        assert outcomes(decoded) == [{name: SHOWN}]
        assert rescued_of(decoded.runs[0]) == [{name: EXACT} | more]


def test_its_bytes_are_told_from_a_records_own_base64():
    texts = [
        json.dumps({"base64": v}, separators=(",", ":")) for v in ("aGkg7aC9", "aGk=", "/w==", 1)
    ]
    assert list(map(is_cut, texts)) == [True, False, False, False]
