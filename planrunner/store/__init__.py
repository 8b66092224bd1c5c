"""Everything that the service remembers.

Each module holds plain functions over a connection. `Database.read` and `Database.write` run one
of them, or a caller's function that combines several, as a single transaction.
"""
