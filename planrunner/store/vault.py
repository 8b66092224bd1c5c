"""The key that keeps a waiting run's parameters out of plain storage."""

import hmac
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken

from planrunner.errors import PlanrunnerError
from planrunner.model import PlanInput

FILE_NAME = "secrets.key"


class Vault:
    def __init__(self, state_dir: Path) -> None:
        """Load the key, which is made on first use. Raises OSError or PlanrunnerError."""
        self._path = state_dir / FILE_NAME
        if not self._path.exists():
            _create(self._path)
        self._key = self._path.read_bytes().strip()
        try:
            self._fernet = Fernet(self._key)
        except ValueError as error:
            mend = "restore it, or remove it and let queued runs fail"
            raise PlanrunnerError(f"{self._path} does not hold a key; {mend}") from error

    def seal(self, plan_input: PlanInput) -> str:
        return self._fernet.encrypt(plan_input.model_dump_json().encode()).decode()

    def unseal(self, sealed: str) -> PlanInput:
        try:
            return PlanInput.model_validate_json(self._fernet.decrypt(sealed))
        except InvalidToken as error:
            message = f"cannot read the run's parameters: {self._path} changed since its submit"
            raise PlanrunnerError(message) from error

    def digest(self, text: str) -> str:
        """Hash text that may hold a secret, in a way that is useless for guessing it."""
        return hmac.new(b"digest:" + self._key, text.encode(), "sha256").hexdigest()


def _create(path: Path) -> None:
    """Of two processes that start together, one's key wins, and it appears whole."""
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft, suppress(FileExistsError):
        draft.write(Fernet.generate_key() + b"\n")
        draft.flush()
        os.fsync(draft.fileno())
        os.link(draft.name, path)
