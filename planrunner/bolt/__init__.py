"""Bolt: finding it, its project for a run, its process, and what it prints."""
