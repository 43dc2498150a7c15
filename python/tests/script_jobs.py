"""Jobs whose ranks run a script, for tests that read what a job prints and what `ringops status` says."""

import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from conftest import PACKAGE_HOME, free_port

LIMIT = 120


def command(*arguments, **options):
    """Runs the `ringops` command."""
    variables = os.environ | {"PYTHONPATH": PACKAGE_HOME, "RINGOPS_SHOW_SOURCE": "1"}
    line = [sys.executable, "-m", "ringops", *map(str, arguments)]
    return subprocess.run(
        line, env=variables, capture_output=True, text=True, timeout=LIMIT, check=False, **options
    )


def until(find):
    """Returns the first value of `find()` that is true."""
    deadline = time.monotonic() + LIMIT
    while not (found := find()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


def line_of(script, text):
    """ "name.py:7", for the one line of the script that holds `text`."""
    [number] = [number for number, line in enumerate(script.read_text().split("\n"), 1) if text in line]
    return f"{script.name}:{number}"


class ScriptJob:
    """Leaving its `with` block kills the ranks that are left."""

    def __init__(self, script, size, **variables):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        variables = {
            "RINGOPS_SHOW_SOURCE": "1",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": PACKAGE_HOME,
        } | variables
        variables |= {
            "RINGOPS_JOB": uuid.uuid4().hex,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
        }
        variables |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
        with self._log.open("a") as log:
            self.ranks = [
                subprocess.Popen(
                    [sys.executable, script],
                    env=os.environ | variables | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                )
                for rank in range(size)
            ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for rank in self.ranks:
            rank.kill()
            rank.communicate()
        print(self.output())
        self._folder.cleanup()

    def output(self):
        return self._log.read_text()

    def has_ended(self):
        return all(rank.poll() is not None for rank in self.ranks)

    def finish(self):
        """Closes the ranks' inputs, and returns their exit statuses."""
        for rank in self.ranks:
            rank.stdin.close()
            rank.stdin = None
        return [rank.wait(LIMIT) for rank in self.ranks]

    def status_once(self, holds):
        """The first status as JSON of which `holds` is true."""

        def ask():
            assert not self.has_ended()
            answer = command("status", "--pid", self.ranks[0].pid, "--json")
            status = answer.returncode == 0 and json.loads(answer.stdout)
            return status and holds(status) and status

        return until(ask)

    def text_once(self, words, pid=None):
        """The first status in words that has `words`. Any one may lack a rank that was slow to answer."""
        pid = pid or self.ranks[0].pid
        return until(lambda: words in (text := command("status", "--pid", pid).stdout) and text)
