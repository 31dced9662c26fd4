"""From a blocker in a stored run to a patch that was verified in a copy of the backend."""
