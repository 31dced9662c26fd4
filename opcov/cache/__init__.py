"""What earlier runs found, reused only while everything behind it is unchanged: verdicts and
guides by a fingerprint of the backend and the judge, and that fingerprint by the files that it was
read from.
"""
