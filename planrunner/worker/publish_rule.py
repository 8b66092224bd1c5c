"""When an environment's live tree may be published."""

from collections.abc import Sequence
from dataclasses import dataclass

from planrunner.code.live import Marker
from planrunner.store.environments import Announcement


@dataclass(frozen=True)
class Decision:
    publish: bool
    answered: Sequence[Announcement] = ()
    """The announcements that this decision deals with."""
    held: str | None = None
    """Why live code that may be newer is not published."""


def decide(
    marker: Marker | None,
    published_marker: str | None,
    heard: Sequence[Announcement],
    *,
    first_deploy: bool,
) -> Decision:
    """While r10k deploys, the old marker sits over mixed files: only a new one says it is over."""
    on_disk = marker and marker.signature
    due = [word for word in heard if word.signature in (None, on_disk)]
    if marker is None:
        if due or not (first_deploy or heard):
            return Decision(True, due)
        return Decision(False, held="its deploy has not written .r10k-deploy.json yet")
    if marker.digest == published_marker and not due:
        return Decision(False)
    if marker.success or any(word.force for word in due):
        return Decision(True, due)
    mend = "deploy again, or use `planrunner code publish --force`"
    return Decision(False, due, held=f"r10k marked its last deploy as failed; {mend}")
