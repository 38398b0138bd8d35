"""What `report`, `find`, `explain` and `compare` say, as data. `views` words and draws it.

It reads the store and asks the diagnosis. All that it writes is the digests of finished hours.
"""
