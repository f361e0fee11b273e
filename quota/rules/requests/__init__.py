"""Answers the command and the Python API."""
