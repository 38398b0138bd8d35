"""`tailgate demo`: a fault staged in a simulated fleet, behind the real gateway.

`scenarios` says how each cause is staged, and `run` plays one out. The gateway is a process of its
own, and the diagnosis sees nothing but its records. The package may use every layer below it.
"""
