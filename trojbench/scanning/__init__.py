"""Asks of one model whether it has a backdoor."""

from trojbench.scanning.inspection import scan
from trojbench.scanning.result import ScanResult

__all__ = ["ScanResult", "scan"]
