"""Sends each request to Apache Kafka and to us, and keeps the differences between the responses."""

import contextlib
import itertools
import random

from lakestream.kafka.handlers import apis
from tests.ecosystem.kafka.differential.compare import CLOSED, Found, Ids, differences, plain
from tests.support.brokers import unique
from tests.support.waiting import until
from tests.support.wire import Wire

NO_SUCH_ID = b"no topic has it!"
KAFKA, OURS = 0, 1
TOPIC = 2  # As a type of resource.
# Kafka's controller answers these before its broker has heard of the change.
_THROUGH_THE_CONTROLLER = {
    *("CreateTopics", "DeleteTopics", "CreatePartitions"),
    *("AlterConfigs", "IncrementalAlterConfigs"),
}
_WITH_A_TIMEOUT = {"CreatePartitions", "DeleteTopics", "DeleteRecords"}  # It is 0 by default.
_ASK_AGAIN = "CONCURRENT_TRANSACTIONS"  # Kafka has begun an abort, and every client retries.


class Run(contextlib.ExitStack):
    """One seeded sequence of requests. Its topics and groups have names that no other run has.

    Requests are written with Kafka's ids, and each gives back Kafka's response.
    """

    def __init__(self, kafka, ours, seed):
        super().__init__()
        self.addresses = kafka, ours
        self.random = random.Random(seed)
        self.ids, self.prefix = Ids(), unique()
        self.found, self.sent = [], set()
        self._numbers, self._decks, self._topic_ids = itertools.count(), {}, {}
        self._kafka = self.enter_context(Wire(kafka))
        self._kafka.create_topic(marker := unique("marker"))
        self._marker = {"resource_type": TOPIC, "resource_name": marker}
        theirs = {each.api_key: each for each in self._kafka.call("ApiVersions", 2).api_keys}
        self.versions = {
            api.name: range(
                max(api.min_version, theirs[api.key].min_version),
                min(api.max_version, theirs[api.key].max_version) + 1,
            )
            for api in apis.APIS
        }
        self.ask = self.connect().ask

    def connect(self, client_id="test", kind=None):
        return self.enter_context(contextlib.closing((kind or Connection)(self, client_id)))

    def name(self):
        return f"{self.prefix}-{next(self._numbers):03}"

    def shuffled(self, *options):
        return self.random.sample(options, len(options))

    def version(self, api, since=0, up_to=99):
        """Deals the API's versions in a random order, and each once before any comes again."""
        allowed = [v for v in self.versions[api] if since <= v <= up_to]
        deck = self._decks.setdefault(api, [])
        if not set(deck) & set(allowed):
            deck += self.shuffled(*allowed)
        deck.remove(version := next(v for v in deck if v in allowed))
        return version

    def topic(self, partitions=1, config=None, suffix=""):
        """Creates a topic. Returns its name and its id."""
        configs = [{"name": key, "value": str(value)} for key, value in (config or {}).items()]
        topic = {
            "name": self.name() + suffix,
            "num_partitions": partitions,
            "replication_factor": 1,
        }
        (created,) = self.ask("CreateTopics", 7, topics=[topic | {"configs": configs}])["topics"]
        assert created["error_code"] == "NONE"
        self._topic_ids[created["name"]] = created["topic_id"]
        return created["name"], created["topic_id"]

    def named(self, topic):
        """The fields that name a topic in the versions with names, and in those with ids."""
        return {"name": topic, "topic_id": self._topic_ids.get(topic, NO_SUCH_ID)}

    def clear(self, topic):
        """Deletes a topic that only one of the two may still have."""
        for address in self.addresses:
            with Wire(address) as wire:
                wire.call("DeleteTopics", 5, topic_names=[topic], timeout_ms=60_000)
        self.settle()

    def settle(self):
        """Waits until Kafka's broker has acted on every change that its controller has made.

        It shows a change before it acts on it, and may take two at once. So this takes two more.
        """
        for _ in range(2):
            config = {"name": "segment.jitter.ms", "value": str(next(self._numbers) + 1)}
            self._kafka.call("AlterConfigs", 2, resources=[self._marker | {"configs": [config]}])
            asked = [self._marker | {"configuration_keys": [config["name"]]}]

            def shown(asked=asked, value=config["value"]):
                (result,) = self._kafka.call("DescribeConfigs", 4, resources=asked).results
                return [each.value for each in result.configs] == [value]

            until(shown, pause=0.001)

    def compare(self, api, version, request, kafka, ours):
        found = differences(kafka, ours, self.ids)
        self.found += (Found(api, version, request, *each) for each in found)

    def wait_for(self, check):
        """Waits until `check(wire)` holds on each side. Nothing is compared."""
        for address in self.addresses:
            with Wire(address) as wire:
                until(lambda wire=wire: check(wire), pause=0.002)


class Connection:
    """A connection to each of the two."""

    def __init__(self, run, client_id):
        self._run, self._client_id = run, client_id
        self._wires = [Wire(address, client_id) for address in run.addresses]

    def close(self):
        for wire in self._wires:
            wire.socket.close()

    def ask(self, api, version=None, /, *, listing=False, rewrite=None, **fields):
        """`listing` keeps only this run's names in the responses, or those with a given prefix.

        `rewrite` takes a known difference out of Kafka's, so that the rest can be compared.
        """
        self.send(api, version, **fields)
        response = self.receive(listing, rewrite)
        if api in _THROUGH_THE_CONTROLLER and not fields.get("validate_only"):
            self._run.settle()
        return response

    def send(self, api, version=None, /, **fields):
        version = self._run.version(api) if version is None else version
        self._run.sent.add((api, version))
        if api in _WITH_A_TIMEOUT:
            fields["timeout_ms"] = 60_000
        self._pending = api, version, fields
        for side in (KAFKA, OURS):
            self._send(side, *self._pending)

    def receive(self, listing=False, rewrite=None):
        responses = [self._receive(side) for side in (KAFKA, OURS)]
        if responses[KAFKA].get("error_code") == _ASK_AGAIN:
            self._run.compare(*self._pending, *responses)
            responses[KAFKA] = until(self._ask_kafka_again)
        if rewrite:
            responses[KAFKA] = rewrite(responses[KAFKA])
        if listing:
            prefix = self._run.prefix if listing is True else listing
            responses = [_only(prefix, response) for response in responses]
        self._run.compare(*self._pending, *responses)
        return responses[KAFKA]

    def _ask_kafka_again(self):
        self._send(KAFKA, *self._pending)
        response = self._receive(KAFKA)
        return response["error_code"] != _ASK_AGAIN and response

    def _send(self, side, api, version, fields):
        translate = self._run.ids.ours if side == OURS else lambda _, value: value
        self._wires[side].send(api, version, **_with_ids(fields, translate))

    def _receive(self, side):
        try:
            return plain(self._wires[side].receive())
        except ConnectionError:
            self._wires[side].socket.close()
            self._wires[side] = Wire(self._run.addresses[side], self._client_id)
            return {"error_code": CLOSED}


def _with_ids(value, translate, field=""):
    """A value that holds ids in its bytes is a function of `translate(field, id)`."""
    if isinstance(value, dict):
        return {name: _with_ids(each, translate, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_with_ids(each, translate) for each in value]
    return value(translate) if callable(value) else translate(field, value)


def _only(prefix, value):
    def is_foreign(each):
        names = ("name", "topic", "group_id", "resource_name", "transactional_id")
        if not isinstance(each, dict) or each.get("resource_type", TOPIC) != TOPIC:
            return False
        return any(name in each and not each[name].startswith(prefix) for name in names)

    if isinstance(value, dict):
        return {name: _only(prefix, each) for name, each in value.items()}
    if isinstance(value, list):
        return [_only(prefix, each) for each in value if not is_foreign(each)]
    return value
