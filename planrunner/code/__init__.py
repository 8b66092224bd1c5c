"""Puppet environments on disk, and their read-only copies. The live tree is only read."""
