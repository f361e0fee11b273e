"""A machine in plain Python for the rules to govern: cards, processes, a broker and the wires between."""
