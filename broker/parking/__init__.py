"""Parking's I/O: weighing a job against the host, proving room for its return, and the self-test."""
