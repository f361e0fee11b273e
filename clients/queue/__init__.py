"""Submitted jobs: each user's own queue, and the runner that works through it. See docs/queue.md."""
