"""The causes. Each module has their signs, by which they claim time, and their wording."""
