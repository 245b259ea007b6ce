"""Runs a command, and watches its ranks from outside."""
