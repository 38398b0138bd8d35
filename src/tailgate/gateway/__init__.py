"""The two servers, the relay between client and replica, and its timing."""
