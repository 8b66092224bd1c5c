"""Puppet Enterprise's APIs: the orchestrator, and RBAC for our token."""
