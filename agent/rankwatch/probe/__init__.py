"""What runs inside a rank: standard library only, Python 3.8 and up.

The agent copies this package into a private folder as `_rankwatch_probe`, so its modules import
each other relatively. Nothing here may raise into the job, block it, or print.
"""
