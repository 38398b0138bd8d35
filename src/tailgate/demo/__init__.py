"""`tailgate demo`: a fault staged in a simulated fleet, behind the real gateway."""
