"""Coverage-guided fuzzing of everything that parses someone else's bytes."""
