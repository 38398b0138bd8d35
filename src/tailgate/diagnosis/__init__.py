"""From records to findings, by one identity for every request:

    total time = healthy time + time claimed by causes + unexplained time

`features` reads the records, `baseline` fits the healthy time, `attribution` lets each of the
`causes` claim a part of the excess, and `findings` reports the causes that did real harm. `tail`
is the way in. Nothing here touches a file, a socket or the clock.
"""
