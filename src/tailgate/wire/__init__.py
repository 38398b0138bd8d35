"""What LLM APIs put on the wire: framing and dialects. No I/O and no clock."""
