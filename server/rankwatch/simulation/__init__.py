"""Synthetic jobs with injected faults, as agents would report them. All of it follows a seed."""
