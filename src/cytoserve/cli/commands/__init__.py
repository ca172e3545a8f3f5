"""The commands, grouped by subject. Each function is named after its command."""
