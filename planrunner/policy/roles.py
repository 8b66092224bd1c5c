"""The roles file, and the caller that it makes of a user's name."""

from dataclasses import dataclass
from enum import StrEnum

from pydantic import Field, RootModel

from planrunner.yamlfile import Names, Section


class Right(StrEnum):
    VIEW_ALL = "view_all"
    CANCEL_ANY = "cancel_any"
    FREEZE = "freeze"
    PUBLISH_CODE = "publish_code"


class Role(Section):
    users: Names = Field(default_factory=list)
    pe_roles: Names = Field(default_factory=list)
    can: list[Right] = Field(default_factory=list)


@dataclass(frozen=True)
class Caller:
    user: str
    roles: frozenset[str]
    rights: frozenset[Right]

    @property
    def sees_all(self) -> bool:
        # Whoever may cancel any run has to be able to find it.
        return bool(self.rights & {Right.VIEW_ALL, Right.CANCEL_ANY})

    def sees(self, requester: str) -> bool:
        return self.sees_all or requester == self.user


def user_name(text: str) -> str:
    """Return the one spelling of a user's name: letter case and stray spaces make no new user."""
    return text.strip().lower()


class Roles(RootModel[dict[str, Role]]):
    def caller(self, user: str) -> Caller:
        held = {
            name: role for name, role in self.root.items() if user in map(user_name, role.users)
        }
        rights = frozenset(right for role in held.values() for right in role.can)
        return Caller(user, frozenset(held), rights)
