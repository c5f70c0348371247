"""Choosing the schedules for a problem, running them, and printing what came of it."""
