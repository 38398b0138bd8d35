"""Reports, requests and incidents as people read them: in a terminal, in a file and in a browser.

It words and draws what `report` works out. It reads the store, and touches no gateway.
"""
