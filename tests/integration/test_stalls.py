"""Readers, and other processes, that stop halfway."""

import asyncio
import signal
import socket
import sqlite3
from contextlib import closing, suppress

import pytest
from structlog.testing import capture_logs
from yarl import URL

from planrunner import service
from planrunner.db.sqlite import FILE_NAME
from planrunner.frontends import readers
from planrunner.store import audit, events, runs
from tests.lab import PATIENCE, finish, skip_ahead, until
from tests.pages.visitor import logged_in

CHUNK = ("é" + "x" * 1022 + "\n") * 256
CHUNKS = 40


def fill(conn, run_id):
    for _ in range(CHUNKS):
        events.append_log(conn, run_id, CHUNK)


async def stalled_reader(lab, path):
    """Ask for something, and read none of the answer."""
    url, reader = URL(lab.url), lab.enter_context(socket.socket())
    reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    reader.setblocking(False)
    await asyncio.get_running_loop().sock_connect(reader, (url.host, url.port))
    token = lab.tokens["admin"]
    reader.send(f"GET {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n\r\n".encode())


async def test_stalled_readers_hold_little_and_are_dropped(lab, either_database, monkeypatch):
    everybody = readers.Readers()
    monkeypatch.setattr(readers, "Readers", lambda: everybody)
    monkeypatch.setattr(readers, "PATIENCE", 3600)
    await lab.start_without_worker(**either_database)
    run = await lab.submit("inner")
    async with service.database_on_host(lab.config) as database:
        await database.write(fill, run.id)
        assert len(await database.read(events.after, run.id, 1)) == 1
    await lab.client.cancel(run.id)
    await lab.ended(run)
    async with service.database_on_host(lab.config) as database:
        await database.write(runs.update, run.id, result=CHUNK * CHUNKS)
    assert await lab.client.log(run.id) == CHUNK * CHUNKS
    assert (await lab.client.get(run.id)).result == CHUNK * CHUNKS

    def dropped():
        return [entry for entry in logged if entry["event"] == "stalled_reader_dropped"]

    def stalled():
        return [each for each in everybody._held if each.get_write_buffer_size()]

    with capture_logs() as logged:
        for path in ("/events", "/log", ""):
            await stalled_reader(lab, f"/api/v1/runs/{run.id}{path}")
        await until(lambda: len(stalled()) == 3)
        assert max(each.get_write_buffer_size() for each in stalled()) < 2**20
        monkeypatch.setattr(readers, "MOST_HELD", 15 * 2**20)  # room for one status, but not two
        await stalled_reader(lab, f"/api/v1/runs/{run.id}")
        await until(dropped)
        assert sum(everybody._held.values()) <= readers.MOST_HELD

        def all_are_dropped():
            skip_ahead(3600)
            return len(dropped()) == 4

        await until(all_are_dropped)
    assert everybody._held == {}


async def test_pages_and_logs_arrive_whole_in_pieces(lab, monkeypatch):
    await lab.start()
    run, visitor = await lab.run("hiplan", message="é"), await logged_in(lab, "admin")
    monkeypatch.setattr(readers, "_PIECE", 100)
    for headers in ({}, {"X-Live": "1"}):  # the second is compressed
        page = await visitor.ask("GET", f"/runs/{run.id}", headers)
        assert (page.status, page.source.rstrip().endswith("</html>")) == (200, True)
    assert (await visitor.ask("GET", f"/runs/{run.id}/log")).source == await lab.client.log(run.id)


async def test_a_page_of_the_audit_record_is_bounded_by_its_size(lab, either_database):
    await lab.start(worker=False, ready=False, **either_database)
    async with service.database_on_host(lab.config) as database:
        await database.write(
            lambda conn: [audit.append(conn, "big", None, {"text": CHUNK}) for _ in range(30)]
        )
    sizes, cursor = [], 0
    while cursor is not None:
        page = (await lab.http("GET", f"/api/v1/audit?action=big&cursor={cursor}")).body
        sizes, cursor = [*sizes, len(page["items"])], page["next_cursor"]
    assert sizes == [8, 8, 8, 6]


@pytest.mark.parametrize("lock", ["IMMEDIATE", "EXCLUSIVE"])
async def test_a_new_worker_waits_for_a_lock_that_a_stopped_process_holds(lab, monkeypatch, lock):
    await lab.configure()
    monkeypatch.setattr("planrunner.db.sqlite.LOCK_WAIT", 0.05)
    monkeypatch.setattr("planrunner.db.transactor.LOCK_WAIT", 1)
    monkeypatch.setattr("planrunner.db.database._LOG_FROM_ATTEMPT", 1)
    other = lab.enter_context(closing(sqlite3.connect(lab.state / FILE_NAME, isolation_level=None)))
    other.execute(f"BEGIN {lock}")

    async def release():
        await until(lambda: any(entry["event"] == "waiting_for_database" for entry in logged))
        other.close()
        monkeypatch.setattr("planrunner.db.transactor.LOCK_WAIT", PATIENCE)

    with capture_logs() as logged:
        releasing = asyncio.ensure_future(release())
        await lab.start()
        await releasing
    assert (await lab.run("inner")).state == "succeeded"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
async def test_a_backup_that_is_ended_leaves_no_copy(lab, either_database, postgres, number):
    await lab.configure(**either_database)
    (folder := lab.site.root / "backups").mkdir()
    if url := either_database.get("database"):
        other = postgres.connect(url)
        other.execute("BEGIN; LOCK TABLE runs")
    else:
        other = sqlite3.connect(lab.state / FILE_NAME, isolation_level=None)
        other.execute("BEGIN EXCLUSIVE")

    async def end_a_backup():
        process = await lab.fork("backup", folder / "first", "-c", lab.config_file)
        await until(lambda: process.returncode or list(folder.glob("*/backup")), interval=0.01)
        with suppress(ProcessLookupError):
            process.send_signal(number)
        return (await finish(process)).code < 0  # or else it gave up on the lock first

    with closing(other):
        await until(end_a_backup)
    assert len(list(folder.iterdir())) == (number == signal.SIGKILL)
    assert (await lab.cli("backup", folder / "second", "-c", lab.config_file)).code == 0
    assert [path.name for path in folder.iterdir()] == ["second"]
