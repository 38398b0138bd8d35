"""What a change to a fleet would do, found by replaying its records on simulated engines."""
