"""Decisions and arithmetic. No I/O: times and random numbers are passed in."""
