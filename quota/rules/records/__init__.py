"""What is stored for the next broker: one small JSON record for each card, user, job, member and buffer."""
