"""One parser reads YAML and JSON. Where the two differ, each keeps its own meaning."""

import json

import pytest

from lakestream_operator.manifests.documents import read_documents

ESCAPED = r"\ud83d\uded2"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "file").write_text(text)
        return list(read_documents(tmp_path / "file"))

    return read


@pytest.mark.parametrize("indent", [None, 0, 2, "\t"])
@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_json_values_are_read_as_json_reads_them(read, indent, ensure_ascii):
    value = {"🛒": ["a🛒🛒", ESCAPED, "\\🛒", "]\n{", "1e3", 1e21, 1e-7, {}, [[]], None]}
    value["breaks"] = "a\x85b \u2028 c \u2029"
    text = json.dumps(value, indent=indent, ensure_ascii=ensure_ascii)
    assert [found for found, _ in read(f"{text}\n\n{text}\n")] == [value, value]


def test_json_values_in_a_row_keep_their_lines(read):
    documents = read('{\n "a": 1\n}\n\n{\n "a": 2\n}\n')
    assert [lines["a",] for _, lines in documents] == [2, 6]


def test_a_surrogate_pair_is_an_escape_only_in_double_quotes(read):
    ((value, _),) = read(f'a: \'{ESCAPED}\'\nb: {ESCAPED}\nc: |-\n  "{ESCAPED}"\nd: "{ESCAPED}"\n')
    assert value == {"a": ESCAPED, "b": ESCAPED, "c": f'"{ESCAPED}"', "d": "🛒"}


def test_an_exponent_makes_a_number_as_it_does_for_kubectl(read):
    assert read('{"a": 1e3, "b": 6.048E8, "c": "1e3"}')[0][0] == {
        "a": 1000,
        "b": 604_800_000,
        "c": "1e3",
    }
    assert read("a: 1e3\nb: 123e456")[0][0] == {"a": 1000, "b": "123e456"}
