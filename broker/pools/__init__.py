"""Memory that the broker owns: the holders that keep it, and the self-test that they must pass first."""
