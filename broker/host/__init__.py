"""Linux as the broker needs it: processes, users and background work."""
