"""What `check` asks of a whole formula, to refuse one that would surprise its reader."""
