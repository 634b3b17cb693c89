from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store

from lakestream_operator.plan.conditions import SpecRejected
from lakestream_operator.plan.workloads import certificates, credentials
from lakestream_operator.plan.workloads.naming import key_of, values_of
from lakestream_operator.resources import parse
from tests.support import manifests
from tests.support.bodies import stored_secret

START = datetime(2026, 1, 1, tzinfo=UTC)


def cluster(tls=None, **spec):
    return parse(manifests.cluster(security={"tls": tls or {}}, **spec))


def issue(previous=(), days=0, **spec):
    observed = {key_of(body): body for body in previous}
    return credentials.tls_secrets(cluster(**spec), observed, START + timedelta(days=days))


def verify(trusting, served, host, days):
    store = Store(x509.load_pem_x509_certificates(values_of(trusting)["ca.crt"]))
    policy = PolicyBuilder().store(store).time(START + timedelta(days=days))
    leaf = x509.load_pem_x509_certificate(values_of(served)["tls.crt"])
    return policy.build_server_verifier(x509.DNSName(host)).verify(leaf, [])


@pytest.mark.parametrize(
    "host",
    [
        "demo-kafka",
        "demo-kafka.data.svc",
        "demo-kafka.data.svc.cluster.local",
        "demo-broker-7.demo-broker.data.svc",
        "kafka.example.com",
        "localhost",
    ],
)
def test_the_certificate_names_every_way_in(host):
    authority, served = issue(external={"advertisedAddress": "kafka.example.com:9094"})
    assert verify(authority, served, host, days=0)
    assert "ca.key" not in values_of(served)


def test_the_certificate_is_renewed_with_a_third_of_its_life_left():
    first = issue()
    assert issue(first, days=59) == first
    authority, served = issue(first, days=61)
    assert authority == first[0]
    assert verify(authority, served, "demo-kafka", days=140)


def test_a_renewed_authority_and_its_earlier_copy_trust_the_same_brokers():
    first = issue()
    before = issue(first, days=2430)
    assert before[0] == first[0]
    after = issue(before, days=2440)
    assert after[0] != first[0]
    assert verify(after[0], before[1], "demo-kafka", days=2440)
    assert verify(first[0], issue(after, days=2600)[1], "demo-kafka", days=2600)


def test_a_new_address_or_a_lost_authority_gives_a_new_certificate():
    first = issue()
    authority, served = issue(first, external={"advertisedAddress": "new.example.com:1"})
    assert verify(first[0], served, "new.example.com", days=0)
    authority, served = issue(first[1:])
    assert verify(authority, served, "demo-kafka", days=0)


def test_damaged_files_are_issued_again():
    damaged = [body | {"data": dict.fromkeys(body["data"], "AAAA")} for body in issue()]
    assert verify(*issue(damaged), "demo-kafka", days=0)


def tls_config(files, days=0):
    given = stored_secret("given", **files)
    subject = cluster({"secretName": "given"})
    return credentials.tls_config(subject, {key_of(given): given}, START + timedelta(days=days))


def test_a_given_certificate_may_be_saved_with_crlf_and_comments():
    files = values_of(issue()[1])
    saved = {name: b"# mine\r\n" + pem.replace(b"\n", b"\r\n") for name, pem in files.items()}
    assert tls_config(saved) == tls_config(files)
    assert tls_config(files).names_the_service


def test_a_given_certificate_needs_neither_ca_crt_nor_the_services_name():
    signer = certificates.authority({}, "public", START)
    files = certificates.server_certificate({}, signer, ["kafka.example.com"], START)
    del files["ca.crt"]
    assert tls_config(files) == credentials.TlsConfig(
        b"", files["tls.crt"], names_the_service=False
    )


@pytest.mark.parametrize(
    ("change", "days", "cause"),
    [
        ({"tls.crt": b"junk"}, 0, "tls.crt is not a PEM certificate"),
        ({"tls.key": b"junk"}, 0, "tls.key is not an unencrypted PEM key"),
        ({"tls.key": values_of(issue()[1])["tls.key"]}, 0, "tls.key is not the key of tls.crt"),
        ({"ca.crt": b"junk"}, 0, "ca.crt is not a PEM certificate"),
        ({}, 91, "tls.crt expired on 2026-04-01"),
    ],
    ids=["certificate", "key", "pair", "authority", "expired"],
)
def test_an_unusable_given_certificate_says_why(change, days, cause):
    with pytest.raises(SpecRejected, match=f"in Secret data/given, {cause}"):
        tls_config(values_of(issue()[1]) | change, days)
