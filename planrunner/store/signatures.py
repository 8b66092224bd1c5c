"""What `bolt plan show` said of each wrapped plan in each revision, and the plans' outlines.

An outline has a row of its own, under a name that no plan has. So release 0.1.0 passes over it,
and removes it with its revision.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, select

from planrunner.db.rows import find, put
from planrunner.db.schema import latest_signatures, signatures
from planrunner.policy.outlines import Outline

_OF_PLANS = select(signatures).where(
    signatures.c.revision.in_(bindparam("revisions", expanding=True)),
    signatures.c.plan.in_(bindparam("plans", expanding=True)),
)


class Signature(NamedTuple):
    """A plan's parameters, or else why Bolt could not load the plan."""

    parameters: dict[str, Any] | None
    error: str | None


class Latest(NamedTuple):
    """The signature that was last read of a plan in an environment."""

    content: str | None
    """The digest of the plan that it was read from."""
    signature: Signature


def add(conn: Connection, revision: str, plan: str, signature: Signature) -> None:
    put(conn, signatures, {"revision": revision, "plan": plan}, signature._asdict())


def of_plans(
    conn: Connection, revisions: Collection[str], plans: Collection[str]
) -> dict[tuple[str, str], Signature]:
    """Return the signatures that have been read, by revision and plan."""
    rows = conn.execute(_OF_PLANS, {"revisions": list(revisions), "plans": list(plans)})
    return {(row.revision, row.plan): Signature(row.parameters, row.error) for row in rows}


def outline_name(digest: str) -> str:
    """Return the name under which `names_in` lists the outline of a reading."""
    return f"outline {digest}"


def add_outlines(conn: Connection, revision: str, outlines: Mapping[str, Outline]) -> None:
    for digest, outline in outlines.items():
        add(conn, revision, outline_name(digest), Signature(outline.model_dump(), None))


def outlines(conn: Connection, revision: str, digests: Collection[str]) -> dict[str, Outline]:
    """Return the outlines that have been read, by their readings' digests."""
    names = {outline_name(digest): digest for digest in digests}
    found = of_plans(conn, [revision], names).items()
    return {names[name]: Outline.model_validate(row.parameters) for (_, name), row in found}


def set_latest(conn: Connection, environment: str, plan: str, found: Latest) -> None:
    values = {"content": found.content, **found.signature._asdict()}
    put(conn, latest_signatures, {"environment": environment, "plan": plan}, values)


def latest(
    conn: Connection, names: Collection[str], plans: Collection[str]
) -> dict[tuple[str, str], Latest]:
    """Return the latest signatures, by environment and plan."""
    wanted = latest_signatures.c.environment.in_(names), latest_signatures.c.plan.in_(plans)
    return {
        (row.environment, row.plan): Latest(row.content, Signature(row.parameters, row.error))
        for row in conn.execute(select(latest_signatures).where(*wanted))
    }


def of_contents(
    conn: Connection, contents: Collection[str], environment: str, *, or_others: bool
) -> dict[str, Signature]:
    """Find signatures by their plans' digests, in one environment or, failing that, in others.

    Errors are left out, since their cause may be in any file.
    """
    columns = latest_signatures.c
    usable = select(latest_signatures).where(columns.error.is_(None))
    own = usable.where(columns.content.in_(contents), columns.environment == environment)
    found = {row.content: Signature(row.parameters, None) for row in conn.execute(own)}
    if or_others and (rest := set(contents) - found.keys()):
        rows = conn.execute(usable.where(columns.content.in_(rest)))
        found |= {row.content: Signature(row.parameters, None) for row in rows}
    return found


def names_in(conn: Connection, revision: str) -> set[str]:
    """Name the plans and the outlines that have been read in a revision."""
    return set(find(conn, signatures, "plan", revision=revision).scalars())


def revisions(conn: Connection) -> set[str]:
    return set(conn.scalars(select(signatures.c.revision).distinct()))


def environments(conn: Connection) -> set[str]:
    return set(conn.scalars(select(latest_signatures.c.environment).distinct()))


def remove(conn: Connection, old_revisions: Collection[str], gone: Collection[str]) -> None:
    """Delete the signatures of some revisions, and the latest of environments that are gone."""
    conn.execute(signatures.delete().where(signatures.c.revision.in_(old_revisions)))
    conn.execute(latest_signatures.delete().where(latest_signatures.c.environment.in_(gone)))
