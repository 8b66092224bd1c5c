"""Wrappers, roles, Puppet types and node scope: decisions that touch nothing."""
