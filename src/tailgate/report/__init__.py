"""What reports, `find`, `explain` and `compare` say, as data. `views` shows it."""
