"""The control loop, and what it keeps: the store, the credit pages and the connections."""
