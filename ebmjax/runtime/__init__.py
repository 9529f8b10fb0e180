"""Precision, devices, memory, threads and progress: how a computation runs, whatever it computes."""
