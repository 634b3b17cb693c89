"""The tables of docs/reference/kafka.md say what the code does."""

import re

from lakestream.api.topics import CONFIGS
from lakestream.kafka.handlers import apis
from tests.support.manifests import ROOT

PAGE = (ROOT / "docs/reference/kafka.md").read_text()


def section(title):
    return PAGE.partition(f"## {title}\n")[2].partition("\n## ")[0]


def needs(api):
    if api.acl.group:
        return f"{api.acl.group} on the group"
    if api.acl.topic:
        return f"{api.acl.topic} on the topic"
    if api.acl.transactional_id:
        return f"{api.acl.transactional_id} on the transactional id"
    return "None" if api.before_login else "Any user"


def test_the_api_table_is_the_codes():
    assert re.findall(r"(?m)^\| \d.*$", section("APIs")) == [
        f"| {api.key} | {api.name} | {api.min_version}-{api.max_version} | {needs(api)} |"
        for api in apis.APIS
    ]


def test_the_topic_configs_are_the_codes():
    active, _, inert = section("Topic configs").partition("These are inert")
    assert dict(re.findall(r"(?m)^\| `(.+?)` \| `(.+?)` \|", active)) == {
        name: config.default for name, config in CONFIGS.items() if not config.inert
    }
    assert re.findall(r"`(.+?)`", inert) == [name for name, each in CONFIGS.items() if each.inert]
