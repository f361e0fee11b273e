"""What the rules remember, and what can be read from it."""
