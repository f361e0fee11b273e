"""Moves jobs to host memory and back. `memory/victims.py` chooses them."""
