"""Commits of github.com/google/torchax. That each is a fix, or good, is as its message says."""

# All that fix or add behaviour of the package, from its move to that repository up to b2d44f0.
FIXES = (
    *("b2d44f0", "027f4f1", "7605a49", "9ce5f2d", "670498d", "1a5db91", "320ff06", "79d339e"),
    *("7d3d4ba", "5648074", "a77c220", "30ebbf7", "cbceadd", "8abcd2d", "3753e68", "6fde7c3"),
    *("3f042a1", "6caffc1", "b4e1b62", "b5a74f1"),
)
GOOD = (*FIXES, "ac59e3d", "ed7d9a3", "9ad2dcd", "060df56", "3f0550c", "94b5af9", "bfb1f5b")
