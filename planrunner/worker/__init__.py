"""Claiming runs, supervising Bolt, the gateway, and publishing code."""
