"""The `planrunner` command."""
