"""The graph of a formula, and the rules that each kind of node has."""
