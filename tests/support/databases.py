"""What stands around a PostgreSQL server in production: copies, a standby and a pooler."""

import dataclasses
import os
import pwd
import shutil
import subprocess

import psycopg

from tests.support.programs import system_program
from tests.support.servers import Postgres, Server


def restored_copy(stores, postgres):
    """The stores as they are after a backup taken now was restored into a second database."""
    dump = subprocess.check_output([postgres.bin / "pg_dump", "-Fc", stores.metadata])
    url = postgres.new_database()
    subprocess.run([postgres.bin / "pg_restore", "-d", url], input=dump, check=True)
    return dataclasses.replace(stores, metadata=url)


class Standby(Postgres):
    """Streams from `primary`."""

    def __init__(self, primary):
        self.bin = primary.bin
        Server.__init__(self)
        self.settings, self.run_as = primary.settings | {"port": self.port}, primary.run_as
        if self.run_as:
            os.chown(self.folder, self.run_as["user"], self.run_as["group"])
        flags = ["-D", "data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        subprocess.run(
            [self.bin / "pg_basebackup", "-d", primary.url(), *flags],
            cwd=self.folder,
            env={"PATH": os.defpath},
            check=True,
            **self.run_as,
        )


class PgBouncer(Server):
    def __init__(self, postgres, mode, port=None):
        """`port` is that of a proxy in front of the server."""
        self.binary = shutil.which("pgbouncer", path="/usr/sbin") or system_program("pgbouncer")
        super().__init__()
        self.postgres = postgres
        (self.folder / "users").write_text(f'"{postgres.user}" "{postgres.password}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={port or postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            f"auth_type = plain\nauth_file = users\npool_mode = {mode}\n"
        )
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self.run_as = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)

    def command(self):
        return [self.binary, "pgbouncer.ini"]

    def through(self, url):
        return url.replace(f":{self.postgres.port}/", f":{self.port}/")

    def answers(self):
        try:
            psycopg.connect(self.through(self.postgres.url())).close()
        except psycopg.OperationalError:
            return False
        return True
