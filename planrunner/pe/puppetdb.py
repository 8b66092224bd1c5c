"""PuppetDB's query API. Nothing here can write to it."""

from dataclasses import dataclass
from typing import Any

from planrunner.pe.connection import Connection


@dataclass(frozen=True)
class PuppetDb:
    url: str
    connection: Connection

    async def query(self, entity: str, query: Any) -> Any:
        """Run a PQL or AST query, at the root if `entity` is empty. Raises PeError."""
        url = f"{self.url}/pdb/query/v4/{entity}".rstrip("/")
        return await self.connection.read_patiently(url, {"query": query})
