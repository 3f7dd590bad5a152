"""The process and its machine: devices, threads, memory, failures and output files."""
