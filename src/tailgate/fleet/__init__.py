"""Replicas, what is known about them, and which one gets a request."""
