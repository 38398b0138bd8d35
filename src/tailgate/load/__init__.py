"""Load that is shaped like production: traces, prompts made from them, and a sender."""
