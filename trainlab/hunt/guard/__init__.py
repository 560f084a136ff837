"""Judging each step, and finding the cause of a bad one."""
