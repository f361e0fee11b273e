"""What the broker listens to: jobs' processes, commands, and Prometheus."""
