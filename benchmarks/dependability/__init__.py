"""Load and fault-injection trials of the service, with real processes on loopback."""
