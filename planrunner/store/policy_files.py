"""The policy files as they were last seen, so that each change is audited once."""

from collections.abc import Mapping

from sqlalchemy import Connection, select

from planrunner.store import audit
from planrunner.store.schema import policy_files


def record(conn: Connection, digests: Mapping[str, str], faults: Mapping[str, str]) -> None:
    before = {row.name: row.digest for row in conn.execute(select(policy_files))}
    for name in sorted({name for name, _ in before.items() ^ digests.items()}):
        change = "removed" if name not in digests else "changed" if name in before else "added"
        details = {"file": name, "change": change, "sha256": digests.get(name)}
        audit.append(conn, "policy_change", None, details | {"fault": faults.get(name)})
        conn.execute(policy_files.delete().where(policy_files.c.name == name))
        if name in digests:
            conn.execute(policy_files.insert().values(name=name, digest=digests[name]))
