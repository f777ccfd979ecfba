"""One file for each family of nodes, with all of its rules."""
