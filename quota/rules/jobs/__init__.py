"""How jobs begin, wait, run and end."""
