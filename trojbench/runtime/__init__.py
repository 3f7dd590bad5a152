"""The process and its machine: devices, threads, failures and output files."""
