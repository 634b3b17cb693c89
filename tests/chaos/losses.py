"""The ways to lose the database, and the recovery from them, as an operator would carry it out.

Each way returns the time by which the database was gone, and leaves its heir at the roles' address.
"""

import dataclasses
import os
import re
import subprocess
import sys
import time
from datetime import datetime

from tests.chaos.cluster import PARTITIONS, assigning
from tests.chaos.history import Look, Loss
from tests.chaos.run import PATIENCE, transactions_commit
from tests.chaos.transactors import COPIERS
from tests.chaos.workload import GROUPS, KEPT_TOPICS
from tests.support.databases import Standby, restored_copy
from tests.support.proxy import Mode
from tests.support.waiting import until

# A process that cannot read the marker within so long stalls, as it may on a busy machine.
SHORT_FENCE = {"storage.cluster.fence.FENCE_TIMEOUT": 5}
_MAIN = "from lakestream_operator.cli.main import main\nmain()"
_PARTITION = re.compile(
    r"- (?P<topic>\w+) partition (?P<number>\d+) \(log (?P<log>\d+)\): "
    r"exact below offset (?P<exact>\d+)"
    r"(; records salvaged: \d+, at offsets (?P<first>\d+) to \d+)?"
    r".*?(; writing goes on at (?P<end>\d+))?$",
    re.MULTILINE,
)
# How the plan of each recovery must begin.
_FINDINGS = {
    "drop": "The database is empty",
    "restore_an_old_dump": "The database is behind the journal",
    "promote_seconds_behind": "The database is behind the journal",
    "promote_within_a_cut": "The database has all that the journal has",
}


class Losses:
    def __init__(self, cluster, workload, random):
        self._cluster, self._workload, self._random = cluster, workload, random
        self._history = workload.history

    def inflict(self):
        """Takes each loss once, in an order that the seed chooses."""
        for name in self._random.sample(list(_FINDINGS), len(_FINDINGS)):
            self.take(name)

    def take(self, name):
        """Returns when the database is recovered, and every kind of client works again."""
        print(time.strftime("%X"), name, flush=True)
        self._recover(name, getattr(self, name)())

    def drop(self):
        time.sleep(self._random.uniform(0, 1))  # Anywhere between two cuts.
        lost = self._drop()
        self._cluster.postgres.execute(f"CREATE DATABASE {self._name}")
        return lost

    def restore_an_old_dump(self):
        cluster = self._cluster
        copy = restored_copy(cluster.stores, cluster.postgres).metadata.rpartition("/")[2]
        query = "SELECT object_key FROM log_index WHERE object_key IS NOT NULL"
        named = {key for (key,) in cluster.postgres.execute(query, copy)}
        with self._workload.topic_deleted():
            until(
                lambda: named - set(cluster.bucket.list()),
                timeout=PATIENCE,
                pause=0.5,
                what="GC to delete an object that the dump needs",
            )
        lost = self._drop()
        cluster.postgres.execute(f"ALTER DATABASE {copy} RENAME TO {self._name}")
        return lost

    def promote_seconds_behind(self):
        standby, link = self._standby()
        link.set(Mode.BLACK_HOLE)
        last = self._cut(self._cluster.postgres)[0] + self._random.randint(2, 4)
        until(lambda: self._cut(self._cluster.postgres)[0] > last, timeout=PATIENCE, pause=0.2)
        time.sleep(self._random.uniform(0, 1))
        self._set_database(Mode.CUT)
        return self._promote(standby)

    def promote_within_a_cut(self):
        """The replica has every cut, and lacks a record that was acknowledged."""
        primary, (standby, link) = self._cluster.postgres, self._standby()

        def is_level():
            return (cut := self._cut(primary)) == self._cut(standby) and not cut[1]

        def falls_behind():
            link.set(Mode.HEALTHY)
            until(is_level, timeout=PATIENCE)
            link.set(Mode.BLACK_HOLE)
            since = time.monotonic()
            until(lambda: self._has_stored_in_an_object(since), timeout=PATIENCE)
            if is_level():
                self._set_database(Mode.CUT)
                until(lambda: not self._sessions(primary), timeout=PATIENCE)
                if is_level():
                    return True
                self._set_database(Mode.HEALTHY)
            return False

        until(falls_behind, timeout=PATIENCE, ignoring=())
        return self._promote(standby)

    @property
    def _name(self):
        return self._cluster.stores.metadata.rpartition("/")[2]

    def _cut(self, server):
        """The number of the last cut, and how many later ones are announced."""
        query = "SELECT cut, (SELECT count(*) FROM journal_uploads) FROM journal_position"
        return server.execute(query, self._name)[0]

    def _sessions(self, server):
        return server.execute(f"SELECT pid FROM pg_stat_activity WHERE datname = '{self._name}'")

    def _has_stored_in_an_object(self, since):
        return any(
            w.sent > since and w.partition[0] == "ledger" and w.is_promised and not w.transaction
            for w in self._history.writes[-500:]
        )

    def _back_off(self):
        """A role that stops stays down until the recovery is over, which spares the processor."""
        for node in self._cluster.nodes:
            assert node.process.poll() is None, f"{node.name} has stopped for no reason"
            node.wanted = False

    def _drop(self):
        self._back_off()
        self._cluster.postgres.drop_database(self._cluster.stores.metadata)
        return time.monotonic()

    def _set_database(self, mode):
        for node in self._cluster.nodes:
            node.database.set(mode)

    def _standby(self):
        """A replica that has caught up, and the proxy through which it streams."""
        primary = self._cluster.postgres
        standby, link = Standby(primary), self._cluster.proxies.to(primary.port)
        standby.settings["primary_conninfo"] = primary.url().replace(
            f":{primary.port}/", f":{link.port}/"
        )
        self._cluster.stack.enter_context(standby)
        [(written,)] = primary.execute("SELECT pg_current_wal_lsn()")
        replayed = f"SELECT pg_last_wal_replay_lsn() >= '{written}'"
        until(lambda: standby.execute(replayed)[0][0], timeout=PATIENCE)
        return standby, link

    def _promote(self, standby):
        """The roles are cut off from the primary. They run on, and must notice by themselves."""
        cluster, lost = self._cluster, time.monotonic()
        self._back_off()
        assert standby.execute(f"SELECT pg_promote(true, {PATIENCE})") == [(True,)]
        cluster.stores = dataclasses.replace(cluster.stores, metadata=standby.url(self._name))
        cluster.postgres = standby
        for node in cluster.nodes:
            node.database.lead_to(standby.port)
        self._set_database(Mode.HEALTHY)
        until(
            lambda: any(node.process.poll() is not None for node in cluster.nodes),
            what="a role to notice that the replica is behind",
        )
        return lost

    def _recover(self, name, lost):
        cluster, history = self._cluster, self._history
        print(time.strftime("%X"), "recover", flush=True)
        urls = "--metadata", cluster.stores.metadata, "--storage", cluster.stores.storage
        done = subprocess.run(
            [sys.executable, "-c", assigning(cluster.constants) + _MAIN, "recover", "--yes", *urls],
            env=os.environ | cluster.stores.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        (cluster.folder / f"{name}.txt").write_text(done.stdout + done.stderr)
        assert done.returncode == 0, done.stdout + done.stderr
        assert done.stdout.startswith(_FINDINGS[name]), done.stdout
        assert "readers will pass over them" not in done.stdout, done.stdout
        for node in cluster.nodes:
            assert node.process.wait(PATIENCE) == 1
        loss, log_ids = _reported(name, lost, done.stdout)
        history.losses.append(loss)
        self._look_at_groups(log_ids)
        print(time.strftime("%X"), "start the roles", flush=True)
        for node in cluster.nodes:
            node.wanted = True
        until(lambda: all(node.answers() for node in cluster.nodes), timeout=PATIENCE)
        print(time.strftime("%X"), "the roles are ready", flush=True)
        failures = self._workload.failures
        until(lambda: failures or self._clients_are_back(loss), timeout=PATIENCE, pause=0.2)
        assert not failures, failures

    def _look_at_groups(self, log_ids):
        """Before any client can commit again, which would hide an offset that was lost."""
        query = "SELECT group_name, log_id, position FROM group_offsets"
        found = {row[:2]: row[2] for row in self._cluster.postgres.execute(query, self._name)}
        self._history.commits += [
            Look(group, partition, found.get((group, log_id), -1), time.monotonic())
            for group in (*GROUPS, COPIERS)
            for partition, log_id in log_ids.items()
            if partition[0] in KEPT_TOPICS
        ]

    def _clients_are_back(self, loss):
        history = self._history
        later = {w.id: w for w in history.writes if w.sent > loss.recovered and w.is_promised}
        return (
            {"idempotent", "retrying", "once"} <= {write.producer for write in later.values()}
            and {read.reader for read in history.reads if read.id in later} == set(GROUPS)
            and transactions_commit(history, loss.recovered)
        )


def _reported(name, lost, report):
    """The loss as the report has it, and each partition's log."""
    now = time.monotonic()
    [cut] = re.findall(r"everything up to (\S+) is exact", report)
    loss = Loss(name, datetime.fromisoformat(cut).timestamp() - time.time() + now, lost, now)
    log_ids = {}
    for line in _PARTITION.finditer(report):
        if line["topic"] in PARTITIONS:
            partition, end = (line["topic"], int(line["number"])), int(line["end"] or line["exact"])
            log_ids[partition], first = int(line["log"]), int(line["first"] or end)
            loss.gaps[partition] = range(int(line["exact"]), first)
            loss.salvaged[partition] = range(first, end)
    assert len(log_ids) == sum(PARTITIONS.values()), report
    return loss, log_ids
