"""Memory for jobs that are admitted: given, lent and asked back."""
