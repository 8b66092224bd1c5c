"""What every use case works with."""

from dataclasses import dataclass

from planrunner.config import CodeConfig, LimitsConfig
from planrunner.policy.rules import Policy
from planrunner.store.database import Database
from planrunner.store.vault import Vault


@dataclass(frozen=True)
class Context:
    database: Database
    policy: Policy
    vault: Vault
    code: CodeConfig
    limits: LimitsConfig
