"""What the gate asks of a build: to make cases, to trace and run them, and to note what ran."""
