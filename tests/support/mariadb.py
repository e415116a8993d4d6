"""`python -m tests.support.mariadb COMMAND...` runs a command with TEST_MARIADB_PORT set.

That is the port of a temporary MariaDB on loopback, which asks for no password.
"""

import getpass
import os
import shutil
import subprocess
import sys
import tempfile

from tests.support.servers import eventually, free_port, listening

if __name__ == "__main__":
    program = shutil.which("mariadbd") or shutil.which("mariadbd", path="/usr/sbin")
    if not program:
        sys.exit("This needs mariadbd on PATH.")
    with tempfile.TemporaryDirectory(prefix="mariadb-") as folder:
        port, own = (
            free_port(),
            ["--no-defaults", f"--datadir={folder}", f"--user={getpass.getuser()}"],
        )
        subprocess.run(["mariadb-install-db", *own], check=True, capture_output=True)
        own += ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={folder}/socket"]
        own += ["--skip-grant-tables", "--character-set-server=utf8mb4", "--debug-no-sync"]
        own += ["--innodb-flush-log-at-trx-commit=0", "--innodb-file-per-table=0"]
        with subprocess.Popen([program, *own], stderr=subprocess.DEVNULL) as server:
            try:
                eventually(lambda: listening(port), within=60)
                env = os.environ | {"TEST_MARIADB_PORT": str(port)}
                sys.exit(subprocess.run(sys.argv[1:], env=env).returncode)
            finally:
                server.kill()
