"""Runs the real-card suite against a deadline. scripts/real-card starts it once it has built.

The runner never calls the driver, so no hang can reach it. Each stage is a pytest process, whose plugin
writes to tests.json as each test starts and ends. The runner watches that file, and ends a test that
outstays its limit.
"""
