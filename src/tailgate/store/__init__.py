"""Records to and from SQLite."""
