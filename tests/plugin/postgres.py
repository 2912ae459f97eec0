"""A real PostgreSQL server, reachable only through a socket in a private folder."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path


def _programs():
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    assert found, "PostgreSQL is not installed: run .ci/install-programs"
    return Path(found).resolve().parent


@contextmanager
def server():
    """Gives a function that makes an empty database and returns its URL."""
    import psycopg

    programs = _programs()
    # PostgreSQL will not run as root, and a socket's path must be short, so pytest's folder does not do.
    with tempfile.TemporaryDirectory(prefix="gate-pg-") as folder:
        options = {"cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if os.getuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        create = [programs / "initdb", "-D", "data", "-U", "gate", "--auth=trust", "--no-sync", "--locale=C"]
        subprocess.run([*create, "--encoding=UTF8"], check=True, **options)
        serve = [programs / "postgres", "-D", "data", "-F", "-k", folder, "-c", "listen_addresses="]

        def url(database):
            return f"postgresql://gate@/{database}?host={folder}"

        def new_database():
            name = f"db{time.monotonic_ns()}"
            with psycopg.connect(url("postgres"), autocommit=True) as connection:
                connection.execute(f"CREATE DATABASE {name}")
            return url(name)

        with subprocess.Popen(serve, **options) as process:
            try:
                while subprocess.run(
                    [programs / "pg_isready", "-h", folder, "-U", "gate"], **options
                ).returncode:
                    assert process.poll() is None, "PostgreSQL did not start"
                    time.sleep(0.1)
                yield new_database
            finally:
                process.send_signal(signal.SIGINT)
