"""The command line, which parses options and prints results. Each command imports its workflow when it runs."""
